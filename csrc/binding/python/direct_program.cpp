// A program on plain CPU tensors, called straight from Python.
#include "binding/program.h"
#include "binding/python/entries.h"
#include "cpu/program/run.h"

namespace fused_rnn::binding {
namespace {

// (tensors): whether each is None, or a plain CPU tensor that has elements.
py::object are_readable(Objects given) {
  const py::tuple tensors = py::reinterpret_borrow<py::object>(given[0]);
  return py::bool_(std::ranges::all_of(items_of(tensors), [](PyObject* tensor) {
    py::object storage;
    const Array array = read_tensor(tensor, storage);
    return tensor == Py_None || (array && !array.empty());
  }));
}

// (words, operands, steps, batch, reverse, the numbers of the results that no user gets to see, whether
// the operands have been laid out): the op's results, or None if they may need that, or it must be the op.
py::object run_program(Objects given) {
  TensorReader reader;
  const bool is_laid_out = given[6] == Py_True;
  const Array words = reader.read(given[0]);
  const py::tuple tensors = py::reinterpret_borrow<py::object>(given[1]);
  std::vector<Array> operands;
  for (PyObject* tensor : items_of(tensors)) {
    const Array& operand = operands.emplace_back(reader.read(tensor));
    if (!operand || !(is_laid_out || operand.contiguous())) return py::none();
  }
  if (!words.contiguous()) return py::none();
  ProgramCall call(words, operands, py::handle(given[2]).cast<int64_t>(),
                   py::handle(given[3]).cast<int64_t>(), py::handle(given[4]).cast<bool>());
  py::list results;
  const program::Program& program = call.with_results([&](const Array& like) {
    py::object tensor;
    void* data = new_tensor(like, tensor, py::handle(given[5]).contains(results.size()));
    results.append(tensor);
    return data;
  });
  const int threads = pool_size();
  {
    const py::gil_scoped_release release;
    cpu::run_program(program, threads);
  }
  return results;
}

}  // namespace

void add_program_calls(py::module_& module) {
  add_fast_call<are_readable, 1>(module, "are_readable");
  add_fast_call<run_program, 7>(module, "run_program");
}

}  // namespace fused_rnn::binding
