// Formatters for numbers, tensor types and source locations.

/** JSON has no NaN or Inf, so the server encodes them as these strings. */
const NON_FINITE_VALUES = { nan: NaN, inf: Infinity, "-inf": -Infinity };

export const parseNumber = (value) => (typeof value === "string" ? NON_FINITE_VALUES[value] : value);

/** Format `jsonValue` with about `digits` significant digits. Return "" if it is missing. */
export function formatNumber(jsonValue, digits = 4) {
  const value = parseNumber(jsonValue);
  if (value === null || value === undefined) return "";
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "Inf");
  const magnitude = Math.abs(value);
  const usesFixedNotation = magnitude === 0 || (magnitude >= 1e-3 && magnitude < 1e6);
  if (!usesFixedNotation) return value.toExponential(digits - 2);
  const integerDigits = Math.ceil(Math.log10(magnitude || 1));
  return String(Number(value.toPrecision(Math.max(digits, integerDigits))));
}

export const formatInteger = (value) => value.toLocaleString("en-US");

export const formatCount = (value, noun) => `${formatInteger(value)} ${noun}${value === 1 ? "" : "s"}`;

export const formatDtypeAndShape = (tensor) => (tensor.dtype ? `${tensor.dtype}[${tensor.shape.join(", ")}]` : "");

export const formatSourceLocation = (op) => (op.file ? `${op.file.split("/").pop()}:${op.line}` : "");

export const truncateText = (text, maxLength) => (text.length > maxLength ? `${text.slice(0, maxLength - 1)}…` : text);
