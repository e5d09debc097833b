// The kernels of a user's cell. program_loop.h says what each does.
#include "cuda/kernels/instances.h"
#include "cuda/program_loop.h"

// The C++ overloads of libm's functions keep a float a float.
template <class Real>
struct fused_rnn::program::Functions {
  static FUSED_INLINE Real round(Real x) { return ::rint(x); }
  static FUSED_INLINE Real sqrt(Real x) { return ::sqrt(x); }
  static FUSED_INLINE Real pow(Real x, Real y) { return ::pow(x, y); }
  static FUSED_INLINE Real exp(Real x) { return ::exp(x); }
  static FUSED_INLINE Real expm1(Real x) { return ::expm1(x); }
  static FUSED_INLINE Real log(Real x) { return ::log(x); }
  static FUSED_INLINE Real log1p(Real x) { return ::log1p(x); }
  static FUSED_INLINE Real sin(Real x) { return ::sin(x); }
  static FUSED_INLINE Real cos(Real x) { return ::cos(x); }
  static FUSED_INLINE Real erf(Real x) { return ::erf(x); }
  static FUSED_INLINE Real atan(Real x) { return ::atan(x); }
};

namespace fused_rnn::cuda {
namespace {

template <class Real>
FUSED_KERNEL(kUtilityThreads, 1)
void interpret(FUSED_PARAMS(InterpreterParams) p) {
  const int64_t row = index_in_grid() / p.width, column = index_in_grid() - row * p.width;
  if (row >= p.rows) return;
  Real registers[program::kMostInstructions];
  for (int64_t step = 0; step < p.steps; ++step) {
    for (int index = 0; index < p.count; ++index) {
      const InterpreterParams::Instruction& instruction = p.instructions[index];
      const auto place = [&](int i) -> Real& {
        if (instruction.reg[i] >= 0) return registers[instruction.reg[i]];
        const Address& address = instruction.addresses[i];
        const bool is_repeated = i > 0 && instruction.op == program::Op::spread;
        return static_cast<Real*>(
            address.data)[step * address.step_stride + row * address.row_stride + (is_repeated ? 0 : column)];
      };
      program::visit_op<Real>(
          instruction.op, [&](auto function) { place(0) = function([&](int i) { return place(1 + i); }); });
    }
  }
}

template <class Real>
FUSED_KERNEL(kUtilityThreads, 1)
void total(FUSED_PARAMS(TotalParams) p) {
  const int64_t row = index_in_grid() / kWarpSize;
  const int lane = thread_index() % kWarpSize;
  if (row >= p.rows) return;
  Real sum = 0;
  for (int64_t column = lane; column < p.width; column += kWarpSize)
    sum += static_cast<const Real*>(p.from.data)[row * p.from.row_stride + column];
  FUSED_UNROLL
  for (int mask = kWarpSize / 2; mask; mask /= 2) sum += shuffle_xor(sum, mask);
  if (lane == 0) static_cast<Real*>(p.to.data)[row * p.to.row_stride] = sum;
}

template <class Real>
FUSED_KERNEL(kUtilityThreads, 1)
void literal(FUSED_PARAMS(LiteralParams) p) {
  if (index_in_grid() < p.width) static_cast<Real*>(p.to)[index_in_grid()] = Real(p.value);
}

}  // namespace

Kernel<InterpreterParams> interpreter_kernel(DType real) {
  return real == DType::float64 ? kernel_of(interpret<double>) : kernel_of(interpret<float>);
}
Kernel<TotalParams> total_kernel(DType real) {
  return real == DType::float64 ? kernel_of(total<double>) : kernel_of(total<float>);
}
Kernel<LiteralParams> literal_kernel(DType real) {
  return real == DType::float64 ? kernel_of(literal<double>) : kernel_of(literal<float>);
}

}  // namespace fused_rnn::cuda
