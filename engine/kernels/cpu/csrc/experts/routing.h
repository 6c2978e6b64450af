// Chooses a row's experts from the router's logits. `ExpertRouting` in kernels/base.py and
// `ExpertsConfig` in common/model/config.py document the fields.
#pragma once

#include <cmath>

#include "../simd.h"
#include "../thread_pool.h"

struct Choice {
  int32_t expert;
  float weight;
};

struct Routing {  // Mirrored in library.py.
  const float *choice_bias, *expert_scales;  // Each may be null.
  int64_t count, per_token, groups, groups_per_token, is_sigmoid, normalize;
  float scale;

  // Writes a row's `per_token` choices, best first. Logits that are NaN give weights that are NaN.
  void route(const float* logits, Choice* choices) const {
    static thread_local std::vector<float> buffer;
    float* merits = scratch(buffer, count + groups);
    std::copy_n(logits, count, merits);
    if (is_sigmoid) {
      for (int64_t e = 0; e < count; ++e) merits[e] = float(sigmoid(logits[e])) + (choice_bias ? choice_bias[e] : 0.f);
      keep_best_groups(merits, merits + count);
    }
    for (int64_t k = 0; k < per_token; ++k) choices[k].expert = take_best(merits, count);

    // Scores are computed in double, so that the last bit of a maths library is rounded away.
    double top = logits[choices[0].expert], total = 0;
    auto score = [&](int64_t e) { return is_sigmoid ? sigmoid(logits[e]) : std::exp(logits[e] - top); };
    if (normalize) {
      for (int64_t k = 0; k < per_token; ++k) total += score(choices[k].expert);
    } else if (is_sigmoid) {
      total = 1;
    } else {
      for (int64_t e = 0; e < count; ++e) total += score(e);
    }
    for (Choice* choice = choices; choice < choices + per_token; ++choice) {
      double factor = double(scale) * (expert_scales ? expert_scales[choice->expert] : 1.f);
      choice->weight = score(choice->expert) / (total + 1e-20) * factor;
    }
  }

  static double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

  // Returns the index of the first of the highest merits, and rules that index out for later calls.
  static int64_t take_best(float* merits, int64_t size) {
    int64_t best = std::max_element(merits, merits + size) - merits;
    merits[best] = -INFINITY;
    return best;
  }

  // Rules out the experts of all but the best groups. `group_merits` is room for one float for each group.
  void keep_best_groups(float* merits, float* group_merits) const {
    const int64_t size = count / groups;
    for (int64_t group = 0; group < groups; ++group) {
      float first = -INFINITY, second = -INFINITY;
      for (const float* merit = merits + group * size; merit < merits + (group + 1) * size; ++merit) {
        second = std::max(second, std::min(first, *merit));
        first = std::max(first, *merit);
      }
      group_merits[group] = first + second;
    }
    for (int64_t k = 0; k < groups_per_token; ++k) take_best(group_merits, groups);
    for (int64_t group = 0; group < groups; ++group)
      if (group_merits[group] != -INFINITY) std::fill_n(merits + group * size, size, -INFINITY);
  }
};
