// Layer norm of rows, in two passes so that threads can share a row between them.
#pragma once

#include "core/norm.h"
#include "cpu/kernels.h"
#include "cpu/simd/shuffle.h"
#include "cpu/simd/storage.h"

namespace fused_rnn::cpu {
namespace {

template <class Real>
struct NormKernels {
  using V = Vec<Real>;
  // Forward: a slice's sum and its squared deviations from its own mean.
  // Backward: the sums of d_normal and of d_normal * normal.
  struct Moments {
    Real first, second, count, unused;
  };
  static_assert(sizeof(Moments) == kMomentCount * sizeof(Real));

  template <class Visitor>
  static FUSED_INLINE void for_row(const Norm& norm, Visitor visit) {
    const auto visit_gate = [&](int64_t gate) FUSED_LAMBDA {
      for_vectors<kLanes<Real>>(norm.units,
                                [&](int64_t u, auto count) FUSED_LAMBDA { visit(gate, u, count); });
    };
    if (norm.gates == 1) return visit_gate(0);  // with far fewer addresses to keep
    for (int64_t gate = 0; gate < norm.gates; ++gate) visit_gate(gate);
  }

  static FUSED_INLINE V counted(V value, Full) { return value; }
  static FUSED_INLINE V counted(V value, int count) {
    return lane_numbers<Real, Real>() < Real(count) ? value : V{};
  }

  static FUSED_INLINE Moments& moments(const Norm& norm, int64_t row, int64_t slice) {
    return *reinterpret_cast<Moments*>(norm.moments.at(row, slice));
  }

  static FUSED_INLINE Moments total(const Norm& norm, int64_t row) {
    Moments sum = moments(norm, row, 0);
    for (int64_t slice = 1; slice < norm.slices; ++slice) {
      const Moments& part = moments(norm, row, slice);
      sum.first += part.first, sum.second += part.second, sum.count += part.count;
    }
    return sum;
  }

  // The sum of term(x, count) over a row, in several chains to hide their latency.
  template <class Term>
  static FUSED_INLINE Real row_sum(const Norm& norm, int64_t row, Term term) {
    constexpr int lanes = kLanes<Real>;
    V sums[4] = {};
    for (int64_t gate = 0; gate < norm.gates; ++gate) {
      const char* x = norm.x.at(row, gate);
      int64_t left = norm.units;
      for (; left >= 4 * lanes; left -= 4 * lanes, x += 4 * kVectorBytes) {
        FUSED_UNROLL
        for (int i = 0; i < 4; ++i) sums[i] += term(load<Real>(x, i * lanes, Full{}), Full{});
      }
      for_vectors<lanes>(
          left, [&](int64_t u, auto count) FUSED_LAMBDA { sums[0] += term(load<Real>(x, u, count), count); });
    }
    const V sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    return sum_each<1>(&sum)[0];
  }

  static void measure(const Norm& given) {
    const Norm norm = given;
    const Real size = norm.gates * norm.units, share = size ? 1 / size : 0;
    // Two loops over the rows: the sums across lanes are slow, and overlap only between rows.
    for (int64_t row = 0; row < norm.rows; ++row) {
      moments(norm, row, norm.slice) = {row_sum(norm, row, [](V x, auto) FUSED_LAMBDA { return x; }), 0, size,
                                        0};
    }
    for (int64_t row = 0; row < norm.rows; ++row) {
      Moments& own = moments(norm, row, norm.slice);
      const Real mean = own.first * share;
      own.second = row_sum(norm, row, [&](V x, auto count) FUSED_LAMBDA {
        const V deviation = counted(x - mean, count);
        return deviation * deviation;
      });
    }
  }

  static void normalize(const Norm& given) {
    const Norm norm = given;
    for (int64_t row = 0; row < norm.rows; ++row) {
      Moments sum = total(norm, row);
      const Real mean = sum.first / sum.count;
      for (int64_t slice = 0; norm.slices > 1 && slice < norm.slices; ++slice) {
        const Moments& part = moments(norm, row, slice);
        const Real offset = part.count ? part.first / part.count - mean : 0;
        sum.second += part.count * offset * offset;
      }
      const Real variance = sum.second / sum.count + Real(kNormEpsilon);
      const Real scale =
          1 / (kSame<Real, float> ? Real(__builtin_sqrtf(variance)) : Real(__builtin_sqrt(variance)));
      if (norm.scale && norm.slice == 0) write(norm.scale.at(row), scale);
      for_row(norm, [&](int64_t gate, int64_t u, auto count) FUSED_LAMBDA {
        const V normal = fused_rnn::normalize(load<Real>(norm.x.at(row, gate), u, count), mean, scale);
        const V shift = norm.shift ? load<Real>(norm.shift.at(0, gate), u, count) : V{};
        store<Real>(norm.y.at(row, gate), u, normal * load<Real>(norm.gain.at(0, gate), u, count) + shift,
                    count);
        if (norm.normal) store<Real>(norm.normal.at(row, gate), u, normal, count);
      });
    }
  }

  static void measure_backward(const Norm& given) {
    const Norm norm = given;
    for (int64_t row = 0; row < norm.rows; ++row) {
      V sums[2] = {};
      for_row(norm, [&](int64_t gate, int64_t u, auto count) FUSED_LAMBDA {
        const V d_y = load<Real>(norm.x.at(row, gate), u, count);
        const V d_gain = d_y * load<Real>(norm.normal.at(row, gate), u, count);
        const V gain = load<Real>(norm.gain.at(0, gate), u, count);
        sums[0] += d_y * gain;
        sums[1] += d_gain * gain;
        add_to<Real>(norm.gain_sum.at(row, gate), u, d_gain);
        if (norm.shift_sum) add_to<Real>(norm.shift_sum.at(row, gate), u, d_y);
      });
      const V both = sum_each<2>(sums);
      moments(norm, row, norm.slice) = {both[0], both[1], Real(norm.gates * norm.units), 0};
    }
  }

  static void normalize_backward(const Norm& given) {
    const Norm norm = given;
    for (int64_t row = 0; row < norm.rows; ++row) {
      const Moments sum = total(norm, row);
      const Real mean_d = sum.first / sum.count, mean_product = sum.second / sum.count;
      const Real scale = read<Real>(norm.scale.at(row));
      for_row(norm, [&](int64_t gate, int64_t u, auto count) FUSED_LAMBDA {
        const V d_normal =
            load<Real>(norm.x.at(row, gate), u, count) * load<Real>(norm.gain.at(0, gate), u, count);
        const V normal = load<Real>(norm.normal.at(row, gate), u, count);
        const V d_x = fused_rnn::normalize_backward(d_normal, normal, mean_d, mean_product, scale);
        store<Real>(norm.y.at(row, gate), u, d_x, count);
      });
    }
  }
};

}  // namespace
}  // namespace fused_rnn::cpu
