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
    float* choice_scores = scratch(buffer, count + groups);
    std::copy_n(logits, count, choice_scores);
    if (is_sigmoid) {
      for (int64_t e = 0; e < count; ++e) choice_scores[e] = float(sigmoid(logits[e])) + (choice_bias ? choice_bias[e] : 0.f);
      keep_best_groups(choice_scores, choice_scores + count);
    }
    for (int64_t k = 0; k < per_token; ++k) choices[k].expert = take_best(choice_scores, count);

    // Scores are computed in double, so that last-bit differences between implementations of exp vanish.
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

  // Returns the index of the first of the highest scores, and rules that index out for later calls.
  static int64_t take_best(float* choice_scores, int64_t size) {
    int64_t best = std::max_element(choice_scores, choice_scores + size) - choice_scores;
    choice_scores[best] = -INFINITY;
    return best;
  }

  // Rules out the experts of all but the best groups. `group_scores` is room for one float for each group.
  void keep_best_groups(float* choice_scores, float* group_scores) const {
    const int64_t size = count / groups;
    for (int64_t group = 0; group < groups; ++group) {
      float first = -INFINITY, second = -INFINITY;
      for (const float* score = choice_scores + group * size; score < choice_scores + (group + 1) * size; ++score) {
        second = std::max(second, std::min(first, *score));
        first = std::max(first, *score);
      }
      group_scores[group] = first + second;
    }
    for (int64_t k = 0; k < groups_per_token; ++k) take_best(group_scores, groups);
    for (int64_t group = 0; group < groups; ++group)
      if (group_scores[group] != -INFINITY) std::fill_n(choice_scores + group * size, size, -INFINITY);
  }
};
