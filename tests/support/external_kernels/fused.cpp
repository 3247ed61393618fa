// Kernels in the style of Apex and flash-attn: bound with pybind11, and writing through C++ data_ptr().
#include <ATen/ops/empty_like.h>
#include <torch/csrc/utils/pybind.h>

#include <cmath>

static void log_into(at::Tensor input, at::Tensor output) {
  for (int64_t index = 0; index < input.numel(); index++)
    output.data_ptr<float>()[index] = std::log(input.data_ptr<float>()[index]);
}

static at::Tensor scale(at::Tensor input, double factor) {
  auto output = at::empty_like(input);
  for (int64_t index = 0; index < input.numel(); index++)
    output.data_ptr<float>()[index] = input.data_ptr<float>()[index] * factor;
  return output;
}

// An operator reads the first kernel's output, and a second kernel overwrites the operator's.
static at::Tensor log_cumsum_log(at::Tensor input) {
  auto temporary = at::empty_like(input);
  log_into(input, temporary);
  auto output = temporary.cumsum(0);
  log_into(output, output);
  return output;
}

static void update_parameters(std::vector<std::vector<at::Tensor>> lists, double learning_rate) {
  for (size_t slot = 0; slot < lists[0].size(); slot++)
    for (int64_t index = 0; index < lists[0][slot].numel(); index++)
      lists[1][slot].data_ptr<float>()[index] -= learning_rate * lists[0][slot].data_ptr<float>()[index];
}

// Keeps its tensors, as an optimizer with a pointer table does.
struct Updater {
  std::vector<std::vector<at::Tensor>> lists;
};

PYBIND11_MODULE(fused, module) {
  module.def("scale", &scale);
  module.def("log_into", &log_into);
  module.def("log_cumsum_log", &log_cumsum_log);
  module.def("update_parameters", &update_parameters);
  module.def("square_with_operators", [](at::Tensor input) { return input.mul(input); });
  pybind11::class_<Updater>(module, "Updater")
      .def(pybind11::init<std::vector<std::vector<at::Tensor>>>())
      .def("step", [](Updater& updater, double learning_rate) { update_parameters(updater.lists, learning_rate); })
      .def("scale", [](Updater&, at::Tensor input) { return scale(input, 2); });
}
