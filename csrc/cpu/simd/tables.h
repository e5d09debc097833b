// Gathers the kernels of simd/ for the instruction set of the including file.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/copy.h"
#include "cpu/simd/interpret.h"
#include "cpu/simd/multiply.h"
#include "cpu/simd/multiply_by_rows.h"
#include "cpu/simd/norm.h"
#include "cpu/simd/pack.h"
#include "cpu/simd/probe.h"
#include "cpu/simd/stages.h"
#include "cpu/simd/zoneout.h"

namespace fused_rnn::cpu {
namespace {

template <class Operands>
constexpr MatrixKernels kMatrixKernels{
    .operand = Operands::dtype,
    .lanes = kLanes<typename Operands::Real>,
    .tile_rows = kTileRows,
    .panel_vectors = kPanelVectors,
    .per_word = Operands::per_word,
    .widest_tile = widest_tile,
    .multiply = multiply<Operands>,
    .multiply_by_rows = multiply_by_rows<Operands>,
    .pack = pack<Operands>,
    .pack_rows = pack_rows<Operands>,
    .spin = spin<Operands>,
};

template <class Real>
constexpr LaneKernels kLaneKernels{
    .copy = copy<Real>,
    .combine = combine<Real>,
    .transpose = copy_transposed<Real>,
    .drain = drain<Real>,
    .claim = claim,
    .stages = stages<Real>,
    .measure = NormKernels<Real>::measure,
    .normalize = NormKernels<Real>::normalize,
    .measure_backward = NormKernels<Real>::measure_backward,
    .normalize_backward = NormKernels<Real>::normalize_backward,
    .zoneout = apply_zoneout<Real, false>,
    .zoneout_backward = apply_zoneout<Real, true>,
    .interpret = interpret<Real>,
    .sum_rows = sum_rows<Real>,
    .scan = scan,
};

template <class Real>
constexpr Kernels kRealKernels{&kMatrixKernels<RealOperands<Real>>, &kLaneKernels<Real>};

}  // namespace
}  // namespace fused_rnn::cpu
