// cpu::PackedMatrix for Python, by way of contiguous NumPy arrays.
#include <pybind11/numpy.h>

#include "binding/python/entries.h"
#include "cpu/plan/plan.h"

namespace fused_rnn::binding {
namespace {

using cpu::PackedMatrix;
template <class T>
using Dense = py::array_t<T, py::array::c_style>;

// The gates, and the slices and rows of the plan to suit.
using Layout = std::tuple<int64_t, int64_t, int64_t>;

PackedMatrix::Shape shape_of(const py::array& values, const Layout& layout) {
  const auto [gates, slices, rows] = layout;
  if (values.ndim() != 2 || values.size() == 0 || gates < 1 || gates > 4 || values.shape(0) % gates != 0)
    fail("only a matrix of 1 to 4 whole gates, none of them empty, can be packed");
  return {gates, values.shape(0) / gates, values.shape(1), slices, rows};
}

template <class Real>
PackedMatrix* pack_reals(const Dense<Real>& values, const Layout& layout, bool tf32) {
  constexpr bool is_float = sizeof(Real) == 4;
  return new PackedMatrix(cpu::current_instruction_set(), shape_of(values, layout), values.data(),
                          is_float ? DType::float32 : DType::float64,
                          is_float && tf32 ? Precision::tf32 : Precision::full);
}

PackedMatrix* pack_int8(const Dense<int8_t>& values, const Dense<float>& row_scales,
                        const Dense<float>& column_scales, const Layout& layout) {
  const PackedMatrix::Shape shape = shape_of(values, layout);
  if (row_scales.size() != values.shape(0) || column_scales.size() != shape.depth)
    fail("an int8 matrix needs a scale for each row, and one for each column");
  if (std::count(values.data(), values.data() + values.size(), -128))
    fail("an int8 matrix's values must lie between -127 and 127");
  return new PackedMatrix(cpu::current_instruction_set(), shape, values.data(), row_scales.data(),
                          column_scales.data());
}

// The arrays that it was made from.
py::tuple unpack(const PackedMatrix& matrix) {
  const int64_t rows = matrix.shape().gates * matrix.shape().units, depth = matrix.shape().depth;
  if (matrix.precision() == Precision::int8) {
    Dense<int8_t> values({rows, depth});
    Dense<float> row_scales(rows), column_scales(depth);
    matrix.unpack(values.mutable_data(), row_scales.mutable_data(), column_scales.mutable_data());
    return py::make_tuple(values, row_scales, column_scales);
  }
  py::array values(matrix.dtype() == DType::float32 ? py::dtype::of<float>() : py::dtype::of<double>(),
                   {rows, depth});
  matrix.unpack(values.mutable_data());
  return py::make_tuple(values);
}

}  // namespace

Array read_packed(py::handle object, py::object& holder) {
  static PyObject* const name = PyUnicode_InternFromString("packed");
  holder = py::getattr(object, name, py::none());
  py::detail::make_caster<PackedMatrix> caster;
  if (holder.is_none() || !caster.load(holder, false)) return {};
  PackedMatrix& matrix = caster;
  const PackedMatrix::Shape& shape = matrix.shape();
  Array array = Array::dense({shape.gates * shape.units, shape.depth}, Element(matrix.dtype()), kHost);
  array.data = &matrix, array.is_packed = true;
  return array;
}

void add_packed_matrix(py::module_& module) {
  py::class_<PackedMatrix>(module, "PackedMatrix", py::is_final())
      .def_static("of_reals", pack_reals<float>)
      .def_static("of_reals", pack_reals<double>)
      .def_static("of_int8", pack_int8)
      .def("unpack", unpack)
      .def_property_readonly("bytes", &PackedMatrix::bytes)
      .def_property_readonly("precision", &PackedMatrix::precision);
}

}  // namespace fused_rnn::binding
