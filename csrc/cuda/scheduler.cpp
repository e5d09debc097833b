#include "cuda/scheduler.h"

#include <bit>
#include <limits>

#include "cuda/backward.h"
#include "cuda/forward.h"

namespace fused_rnn::cuda {
namespace {

// The costs are rough, so every schedule near the cheapest gets a turn. A plan's first run loads its kernels.
constexpr double kWorthTiming = 4;  // times the cheapest plan's cost
constexpr int kPlansPerSchedule = 2, kTimedRuns = 3;

constexpr const char* kPleaseReport = ". Please report this, with the output of `python -m fused_rnn`";

}  // namespace

Scheduler& Scheduler::of(int device) {
  static std::mutex mutex;
  static auto& all = *new std::map<int, Scheduler>;  // other threads may outlive static destructors
  const std::lock_guard lock(mutex);
  return all[device];
}

void Scheduler::forward(Device& device, const Layer& layer, const Settings& settings) {
  serve({device, settings, problem_of(layer), variant_of(layer, nullptr), Pass::forward},
        [&](const Plan& plan) { run_forward(device, layer, plan); });
}

void Scheduler::backward(Device& device, const Layer& layer, const LayerGradients& gradients,
                         const Settings& settings) {
  const Problem problem = problem_of(layer);
  serve({device, settings, problem, variant_of(layer, &gradients), Pass::backward}, [&](const Plan& plan) {
    Plans plans{.backward = plan};
    if (problem.recompute) {
      plans.forward = proved_plan({device, settings, problem, variant_of(layer, nullptr), Pass::forward});
    }
    run_backward(device, layer, gradients, plans);
  });
}

// A pass overwrites all of its results and none of its arguments, so it can be run again.
void Scheduler::serve(const Request& request, const Run& run) {
  for (;;) {
    try {
      if (request.settings.measures) measure(request, run);
      return run(proved_plan(request));
    } catch (const LaunchRefused& refusal) {
      switch_off(request, refusal.is_cluster ? Schedule::cluster : Schedule::grid, refusal.what());
    }
  }
}

Plan Scheduler::proved_plan(const Request& request) {
  for (Schedules usable = working();;) {
    const Plan plan =
        best_plan(request.problem, request.pass, request.device.limits(), request.settings, usable);
    if (is_proved(request, plan)) return plan;
    usable &= ~only(plan.tiling.schedule);
  }
}

// A capture cannot wait for a proof. Stepwise then serves without one.
bool Scheduler::is_proved(const Request& request, const Plan& plan) {
  const Schedule schedule = plan.tiling.schedule;
  const ProofKey key{request.variant, request.pass, schedule};
  const Proof* stepwise = require_stepwise(request);
  if (schedule == Schedule::stepwise) return true;
  if (const Proof* known = find(proofs_, key)) return known->failure.empty();
  if (!stepwise || request.device.is_capturing()) return false;

  const auto proof = prove_tiles(request.device, request.variant, request.pass, plan, *stepwise);
  if (proof && !proof->failure.empty()) switch_off(request, schedule, proof->failure);
  return record(key, proof.value_or(Proof{"no tiling fits the sample"})).failure.empty();
}

// Throws if it has failed. Null if a capture has kept it from being made.
const Proof* Scheduler::require_stepwise(const Request& request) {
  const ProofKey key{request.variant, Pass::forward, Schedule::stepwise};  // one proof covers both passes
  const Proof* known = find(proofs_, key);
  if (!known) {
    if (request.device.is_capturing()) return nullptr;
    Proof proof = prove_stepwise(request.device, request.variant, request.settings.cpu);
    if (!proof.failure.empty()) {
      proof.failure = "the CUDA kernels give wrong results on " + request.device.description() +
                      ". In the proof of a " + describe(request.variant) + ", " + proof.failure +
                      kPleaseReport;
    }
    known = &record(key, proof);
  }
  if (!known->failure.empty()) throw std::runtime_error("fused_rnn: " + known->failure);
  return known;
}

// One fault is enough to distrust a schedule for every cell and dtype.
void Scheduler::switch_off(const Request& request, Schedule schedule, const std::string& why) {
  const std::string failure = std::string("in the ") +
                              (request.pass == Pass::forward ? "forward" : "backward") + " pass of a " +
                              describe(request.variant) + ", " + why;
  {
    const std::lock_guard lock(mutex_);
    std::string& first = verdicts_[int(schedule)].failure;
    if (!first.empty()) return;
    first = failure;
  }
  request.settings.warn(std::string("fused_rnn: the CUDA schedule '") + name_of(schedule) + "' failed on " +
                        request.device.description() +
                        ", so it is switched off and a slower one takes over: " + failure + kPleaseReport);
}

// Times the call itself, by the host's clock, since the cost of launching counts too.
void Scheduler::measure(const Request& request, const Run& run) {
  const ShapeKey key = shape_key(request.problem, request.pass, request.settings.allowed);
  if (find(winners_, key) || request.device.is_capturing()) return;
  std::vector<Plan> rivals;
  int taken[kScheduleCount] = {};
  for (const Plan& plan : ranked_plans(request.problem, request.pass, request.device.limits(),
                                       request.settings.allowed & working())) {
    const Schedule schedule = plan.tiling.schedule;
    if (!rivals.empty() && plan.cost > kWorthTiming * rivals[0].cost) break;
    if (taken[int(schedule)]++ < kPlansPerSchedule && working() & only(schedule) && is_proved(request, plan))
      rivals.push_back(plan);
  }
  if (rivals.size() < 2) return;
  Tiling winner;
  double shortest = std::numeric_limits<double>::infinity();
  for (int round = 0; round < kTimedRuns; ++round) {
    for (const Plan& plan : rivals) {
      const double start = request.device.finish();
      run(plan);
      const double seconds = request.device.finish() - start;
      if (seconds < shortest) std::tie(shortest, winner) = std::pair(seconds, plan.tiling);
    }
  }
  const std::lock_guard lock(mutex_);
  winners_.emplace(key, winner);
}

// Lengths vary from batch to batch, and hardly change the ranking: those within a factor of two share a key.
Scheduler::ShapeKey Scheduler::shape_key(const Problem& problem, Pass pass, Schedules allowed) {
  const Spec& spec = problem.spec;
  return {spec.cell,          int(spec.dtype),
          spec.directions,    spec.input_size,
          spec.hidden_size,   spec.options(),
          problem.batch,      int64_t(std::bit_width(uint64_t(problem.steps))),
          problem.allow_tf32, problem.recompute,
          int(pass),          allowed};
}

Plan Scheduler::best_plan(const Problem& problem, Pass pass, const Limits& limits, const Settings& settings,
                          Schedules usable) const {
  const Tiling* winner =
      settings.measures ? find(winners_, shape_key(problem, pass, settings.allowed)) : nullptr;
  if (winner) {
    for (Plan& plan :
         ranked_plans(problem, pass, limits, only(winner->schedule) & settings.allowed & usable)) {
      if (plan.tiling.unit_bits != winner->unit_bits || plan.tiling.rows != winner->rows) continue;
      plan.reason = "the fastest when timed";
      return plan;
    }
  }
  return make_plan(problem, pass, limits, settings.allowed, usable);
}

Plan Scheduler::expected_plan(const Problem& problem, Pass pass, const Limits& limits,
                              const Settings& settings) const {
  return best_plan(problem, pass, limits, settings, working());
}

// Nothing stands behind stepwise, so its failures are raised, call by call.
Schedules Scheduler::working() const {
  const std::lock_guard lock(mutex_);
  Schedules schedules = only(Schedule::stepwise);
  for (int i = 0; i < kScheduleCount; ++i) schedules |= verdicts_[i].failure.empty() ? only(Schedule(i)) : 0;
  return schedules;
}

Verdict Scheduler::verdict(Schedule schedule) const {
  const std::lock_guard lock(mutex_);
  return verdicts_[int(schedule)];
}

// Returns the proof that stands, which may be another thread's.
const Proof& Scheduler::record(const ProofKey& key, const Proof& proof) {
  const Schedule schedule = std::get<Schedule>(key);
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = proofs_.emplace(key, proof);
  Verdict& verdict = verdicts_[int(schedule)];
  verdict.proofs_passed += is_new && proof.failure.empty();
  if (schedule == Schedule::stepwise && verdict.failure.empty()) verdict.failure = proof.failure;
  return entry->second;
}

template <class Key, class Value>
const Value* Scheduler::find(const std::map<Key, Value>& map, const Key& key) const {
  const std::lock_guard lock(mutex_);
  const auto found = map.find(key);
  return found == map.end() ? nullptr : &found->second;
}

}  // namespace fused_rnn::cuda
