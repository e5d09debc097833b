// Runs each layer on a plan that its device has proved, and on request on the one that it has timed fastest.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <mutex>

#include "cuda/proof.h"

namespace fused_rnn::cuda {

// What the process asks of one call, and lends to it.
struct Settings {
  Schedules allowed;
  bool measures;  // times a new shape's best plans, and takes the winner
  const HostKernels& cpu;
  void (*warn)(const std::string& message);
};

struct Verdict {
  int proofs_passed = 0;
  std::string failure;  // the first
};

// One for each device, shared by all threads. No lock is held while the device works or `warn` runs, so two
// threads may each make the same proof.
class Scheduler {
 public:
  static Scheduler& of(int device);

  void forward(Device& device, const Layer& layer, const Settings& settings);
  void backward(Device& device, const Layer& layer, const LayerGradients& gradients,
                const Settings& settings);

  // What a call gets, unless it then fails a proof or is the first to be timed. Nothing is run.
  Plan expected_plan(const Problem& problem, Pass pass, const Limits& limits, const Settings& settings) const;
  Verdict verdict(Schedule schedule) const;

 private:
  struct Request {
    Device& device;
    const Settings& settings;
    Problem problem;
    Variant variant;
    Pass pass;
  };
  using Run = std::function<void(const Plan&)>;
  using ProofKey = std::tuple<Variant, Pass, Schedule>;
  using ShapeKey = std::array<int64_t, 12>;

  void serve(const Request& request, const Run& run);
  Plan proved_plan(const Request& request);
  bool is_proved(const Request& request, const Plan& plan);
  const Proof* require_stepwise(const Request& request);
  void measure(const Request& request, const Run& run);
  void switch_off(const Request& request, Schedule schedule, const std::string& why);

  Schedules working() const;
  Plan best_plan(const Problem& problem, Pass pass, const Limits& limits, const Settings& settings,
                 Schedules usable) const;
  static ShapeKey shape_key(const Problem& problem, Pass pass, Schedules allowed);
  const Proof& record(const ProofKey& key, const Proof& proof);
  template <class Key, class Value>
  const Value* find(const std::map<Key, Value>& map, const Key& key) const;

  mutable std::mutex mutex_;
  // Entries never change or go, so they may be read without the lock.
  std::map<ProofKey, Proof> proofs_;
  std::map<ShapeKey, Tiling> winners_;
  Verdict verdicts_[kScheduleCount];
};

}  // namespace fused_rnn::cuda
