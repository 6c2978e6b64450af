// Chooses a token from each row of logits. sampling/draw.py is the reference, and sampling/noise.py
// defines the noise.
//
// A token's "weight" is its probability divided by the largest probability, and its "cost" is its
// noise divided by its weight. Of the tokens that the filters keep, the one of least cost is drawn.
#include <cmath>
#include <functional>
#include <limits>

#include "simd.h"
#include "thread_pool.h"

namespace {

typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));

constexpr int64_t kNoToken = -1;  // NO_TOKEN in sampling/params.py.
constexpr int64_t kBlock = 256;   // A pass skips a block of this many tokens if its maximum is too small.
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A row of the float64 table that sampling/cpu_kernel.py passes.
struct RowParams {
  double temperature;  // 0 for greedy.
  double top_k;        // 0 keeps every token.
  double top_p, min_p;
};

struct NoiseKey {
  uint32_t words[3];
};

// `Word` is uint32_t or Bits.
template <class Word>
KV_INLINE Word mix(Word x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// The first 32 bits of a token's uniform number.
template <class Word>
KV_INLINE Word high_bits(NoiseKey key, Word token) {
  return mix(mix(token + key.words[0]) ^ key.words[1]);
}

double noise(NoiseKey key, uint32_t token) {
  uint32_t high = high_bits(key, token), low = mix(high ^ key.words[2]) >> 12;
  return -std::log1p(-(high + (low + 0.5) * 0x1p-20) * 0x1p-32);
}

// Cuts `values` down to the `count` largest, and returns the smallest of those.
float keep_largest(std::vector<float>& values, size_t count) {
  std::nth_element(values.begin(), values.begin() + (count - 1), values.end(), std::greater<float>());
  values.resize(count);
  return values.back();
}

// Samples one row at a time. Each thread has a RowSampler, whose buffers are kept between rows.
class RowSampler {
 public:
  int64_t sample(const float* logits, int64_t vocab_size, const RowParams& params, NoiseKey key) {
    start_row(logits, vocab_size);
    int64_t likeliest = find_likeliest();
    if (likeliest == kNoToken || params.temperature == 0) return likeliest;

    double mass = compute_weights(logits[likeliest], params.temperature);
    float threshold = std::max(float(params.min_p), std::numeric_limits<float>::min());
    if (params.top_k > 0 && params.top_k < vocab_size) {
      threshold = std::max(threshold, find_top_k(size_t(params.top_k)));
      mass = 0;
      for (float weight : top_k_) mass += weight;
    }
    // Top-p needs no sort. If top-p keeps the cheapest token, that token is also the cheapest of the
    // kept ones. If not, top-p drops every token that is no likelier, and the search is repeated
    // without them. That takes 1 + ln(1 / top_p) searches on average.
    while (true) {
      int64_t token = find_cheapest(key, threshold, likeliest);
      float weight = weights_[token];
      if (params.top_p >= 1 || weight >= 1 || mass_above(weight) < params.top_p * mass) return token;
      threshold = std::nextafter(weight, kInfinity);
    }
  }

 private:
  void start_row(const float* logits, int64_t vocab_size) {
    logits_ = logits;
    num_blocks_ = ceil_div(vocab_size, kBlock);
    maxima_.resize(num_blocks_);
    float* padding = std::copy(logits + (num_blocks_ - 1) * kBlock, logits + vocab_size, last_block_);
    std::fill(padding, last_block_ + kBlock, -kInfinity);
  }

  const float* logits_of(int64_t block) const { return block + 1 < num_blocks_ ? logits_ + block * kBlock : last_block_; }

  // The first token with the largest logit, or kNoToken if that logit is infinite or any is NaN.
  int64_t find_likeliest() const {
    float top = -kInfinity;
    int64_t top_block = 0;
    Bits is_nan = {};
    for (int64_t block = 0; block < num_blocks_; ++block) {
      const float* logits = logits_of(block);
      Vec largest = splat(-kInfinity);
      for (int64_t i = 0; i < kBlock; i += kLanes) {
        Vec x = load(logits + i);
        is_nan |= (Bits)(x != x);
        largest = max(largest, x);
      }
      if (float block_top = max_of(largest); block_top > top) top = block_top, top_block = block;
    }
    for (int lane = 0; lane < kLanes; ++lane)
      if (is_nan[lane]) return kNoToken;
    if (std::isinf(top)) return kNoToken;
    const float* logits = logits_of(top_block);
    return top_block * kBlock + (std::find(logits, logits + kBlock, top) - logits);
  }

  // Fills `weights_` and `maxima_`, and returns the sum of the weights.
  double compute_weights(float top, double temperature) {
    float* weights = weights_ = scratch(weights_buffer_, num_blocks_ * kBlock);
    float scale = float(kLog2E / temperature);
    double mass = 0;
    for (int64_t block = 0; block < num_blocks_; ++block) {
      const float* logits = logits_of(block);
      Vec largest = {}, sum = {};
      for (int64_t i = 0; i < kBlock; i += kLanes) {
        Vec weight = power_of_two((load(logits + i) - top) * scale);
        store(weights + block * kBlock + i, weight);
        largest = max(largest, weight);
        sum += weight;
      }
      maxima_[block] = max_of(largest);
      mass += sum_of(sum);
    }
    return mass;
  }

  // Puts the `k` largest weights in `top_k_`, and returns the smallest of them.
  float find_top_k(size_t k) {
    // At least k weights reach `bound`, so only larger weights can change the result.
    top_k_ = maxima_;
    float bound = k <= top_k_.size() ? keep_largest(top_k_, k) : 0.f;
    top_k_.assign(k, bound);
    for (int64_t block = 0; block < num_blocks_; ++block) {
      if (maxima_[block] <= bound) continue;
      const float* weights = weights_ + block * kBlock;
      for (int64_t i = 0; i < kBlock; ++i)
        if (weights[i] > bound) top_k_.push_back(weights[i]);
      if (top_k_.size() >= 3 * k) bound = keep_largest(top_k_, k);
    }
    return keep_largest(top_k_, k);
  }

  // The sum of the weights that are larger than `limit`.
  double mass_above(float limit) const {
    double mass = 0;
    for (int64_t block = 0; block < num_blocks_; ++block) {
      if (maxima_[block] <= limit) continue;
      Vec sum = {};
      for (int64_t i = 0; i < kBlock; i += kLanes) {
        Vec weight = load(weights_ + block * kBlock + i);
        sum += weight > limit ? weight : Vec{};
      }
      mass += sum_of(sum);
    }
    return mass;
  }

  // The token of least cost among `likeliest` and those whose weight is `threshold` or more.
  //
  // A token's noise is never less than its uniform number. So that number's first bits rule out
  // nearly every token, and the noise itself is computed only for a few.
  int64_t find_cheapest(NoiseKey key, float threshold, int64_t likeliest) const {
    int64_t cheapest = likeliest;
    double least_cost = noise(key, uint32_t(likeliest));
    Bits lanes = {};
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    for (int64_t block = 0; block < num_blocks_; ++block) {
      if (maxima_[block] < threshold) continue;
      int64_t first = block * kBlock;
      float limit = float(least_cost * 0x1.001p31);  // A little over 2^31, to allow for rounding.
      float margins[kBlock];                         // Negative for a token that is ruled out.
      Vec largest = splat(-1.f);
      for (int64_t i = 0; i < kBlock; i += kLanes) {
        Vec weight = load(weights_ + first + i);
        Vec uniform = __builtin_convertvector((Ints)(high_bits(key, lanes + uint32_t(first + i)) >> 1), Vec);
        Vec margin = weight >= threshold ? weight * limit - uniform : splat(-1.f);
        store(margins + i, margin);
        largest = max(largest, margin);
      }
      if (max_of(largest) < 0) continue;
      for (int64_t token = first; token < first + kBlock; ++token) {
        if (margins[token - first] < 0) continue;
        double cost = noise(key, uint32_t(token)) / weights_[token];
        if (cost < least_cost) least_cost = cost, cheapest = token;
      }
    }
    return cheapest;
  }

  const float* logits_ = nullptr;
  int64_t num_blocks_ = 0;
  float last_block_[kBlock];  // The row's last logits, padded with minus infinity.
  float* weights_ = nullptr;  // Points into `weights_buffer_`.
  std::vector<float> weights_buffer_;
  std::vector<float> maxima_;  // Each block's largest weight.
  std::vector<float> top_k_;
};

}  // namespace

// `logits` is [rows][vocab_size]. `params`, `keys` and `tokens` have an item for each row.
KV_EXPORT void kv_sample(ThreadPool* threads, const float* logits, const RowParams* params, const NoiseKey* keys,
                         int64_t* tokens, int64_t rows, int64_t vocab_size) {
  threads->run(rows, [=](int64_t row) {
    static thread_local RowSampler sampler;
    tokens[row] = sampler.sample(logits + row * vocab_size, vocab_size, params[row], keys[row]);
  });
}
