// The selection in the tensor inspector. Every move updates the URL, which re-renders the view.
import { replaceQuery } from "opscope/router.js";

export const clamp = (value, low, high) => Math.max(low, Math.min(value, high));

/** `indices` identifies the selected element, and `axes` the one or two axes of the displayed plane. */
export class TensorCursor {
  constructor(shape, indices, axes) {
    Object.assign(this, { shape, indices, axes });
  }

  /** The [row, column] axes. The row axis is null if the plane has one axis. */
  get planeAxes() {
    return [null, ...this.axes].slice(-2);
  }

  /** The [row, column] of the selected element. */
  get planeIndices() {
    return this.planeAxes.map((axis) => (axis === null ? 0 : this.indices[axis]));
  }

  /** Return the tensor indices of the element at `planeIndices`, clamped to the shape. */
  getIndicesAt(...planeIndices) {
    const { planeAxes, shape } = this;
    return this.indices.map((index, axis) =>
      planeAxes.includes(axis) ? clamp(planeIndices[planeAxes.indexOf(axis)], 0, shape[axis] - 1) : index,
    );
  }

  moveTo(row, column) {
    replaceQuery({ at: this.getIndicesAt(row, column).join(",") });
  }

  moveAlongAxis(axis, index) {
    replaceQuery({ at: this.indices.with(axis, clamp(Math.trunc(index), 0, this.shape[axis] - 1)).join(",") });
  }

  /** Make `axis` the rows (0), the columns (1) or fixed (""). It swaps roles with the axis that had `role`. */
  assignAxisRole(axis, role) {
    const { planeAxes } = this;
    const previousRole = planeAxes.indexOf(axis);
    if (previousRole >= 0) planeAxes[previousRole] = role === "" ? null : planeAxes[role];
    if (role !== "") planeAxes[role] = axis;
    const axes = planeAxes.filter((planeAxis) => planeAxis !== null);
    replaceQuery({ axes: (axes.length ? axes : this.axes).join(","), window: null });
  }
}
