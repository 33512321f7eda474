// What each kernel is given. Python has checked every pointer, size and stride in here.
#pragma once

// Standard headers come before any target pragma, so that their inline functions stay portable.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

using Index = int64_t;

enum class Dtype { float32, bfloat16, float16 };

constexpr Index size_of(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }

// A [batch, token, head, channel] tensor with adjacent channels. Strides are in bytes.
struct Heads {
  char* data;
  Index batch, token, head;

  char* at(Index b, Index t, Index h) const { return data + b * batch + t * token + h * head; }
};

struct Rotation {
  struct Operand {
    Heads input;
    char* output;  // contiguous, unless it is the input
    Index heads;
  };
  Dtype dtype;
  Operand operands[2];
  const char *cos, *sin;   // float32 [rows, rotary_dim]
  const Index* positions;  // the row of each token; null if the rows are in token order
  Index batch, tokens;
  Index rows_per_batch;  // 0 if the whole batch shares its rows
  Index head_size, rotary_dim;
  bool interleaved;
  int threads;
};

struct Attention {
  Dtype dtype;
  Heads query, key, value;  // key j is in slot j % slots
  char* output;             // contiguous
  const bool* mask;         // [batch, slots], or null
  const float* sinks;       // [heads], or null
  const Index* bounds;      // [sequences + 1] if batch row 0 packs them all, or null
  Index sequences, queries, length, slots;
  Index heads, kv_heads, head_size, value_size;
  Index behind, ahead;  // the query at p sees keys p - behind to p + ahead
  bool causal;
  float scale, softcap;  // a cap of 0 is none
  int threads;
  Index kept;
  Heads kept_query, kept_key, kept_value;
  const Index* kept_positions;  // [sequences, kept], negative where there is no such token
};

struct Store {
  Dtype dtype;
  Heads source[2], ring[2];
  Index channels[2];
  Index batch, tokens, heads, start, slots;
};

// Contiguous rows, optionally scaled to unit root mean square and then by a weight.
struct Rows {
  Dtype dtype;
  const char* data;
  Index count, width;
  Dtype norm_dtype;
  const char* norm_weight;
  float epsilon;
};

struct Normalization {
  Rows input;
  char* output;
  int threads;
};

struct Projection {
  struct Part {
    const char *weight, *bias;
    char* output;
    Index width;
  };
  Rows input;
  Dtype weight_dtype;
  std::vector<Part> parts;
  bool gated;            // silu(part 0) * part 1, written to the output of part 0
  const char* residual;  // added to the only output, or null
  int threads;
};

struct Kernels {
  const char* name;
  void (*rotate)(const Rotation&);
  void (*attend)(const Attention&);
  void (*project)(const Projection&);
  void (*normalize)(const Normalization&);
};

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels;

// Working memory of the calling thread, aligned to a cache line and valid until its next request.
// Ask before a parallel region: an exception cannot leave one.
float* scratch(Index floats);
