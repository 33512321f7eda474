// What the entry points and the kernels share. Python has checked every address, size and stride.
#pragma once

// Standard headers come before any target pragma, so that their inline functions stay portable.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

using Index = int64_t;

enum class Dtype { float32, bfloat16, float16, e8m0 };  // the last is for scales only

constexpr Index size_of(Dtype dtype) { return dtype == Dtype::float32 ? 4 : dtype == Dtype::e8m0 ? 1 : 2; }

enum class Code { none, int4, int8, fp4, fp8 };

// A contiguous matrix of floats, or the parts of a `QuantizedTensor`.
struct Weight {
  const char* data;
  Dtype dtype;  // of the floats, or else of the scales
  Code code;
  const char *scales, *zeros;
  Index block_rows, group;
};

// A [batch, token, head, channel] tensor with adjacent channels. Strides are in bytes.
struct Heads {
  char* data;
  Index batch, token, head;

  char* at(Index b, Index t, Index h) const { return data + b * batch + t * token + h * head; }
};

// The keyword arguments of an entry point. They must come in the order in which they are read.
class Arguments {
 public:
  virtual Index integer(const char* name) = 0;
  virtual float real(const char* name) = 0;
  virtual std::vector<Index> integers(const char* name) = 0;
  // Where these take None, they give null.
  virtual char* address(const char* name) = 0;
  virtual std::vector<char*> addresses(const char* name) = 0;
  virtual std::vector<Weight> weights(const char* name) = 0;  // tuples of the fields, or of the first two
  virtual Heads heads(const char* name, Dtype dtype) = 0;     // (address, strides in elements)

  bool flag(const char* name) { return integer(name) != 0; }
  int threads() { return static_cast<int>(integer("threads")); }
  Dtype dtype(const char* name) { return static_cast<Dtype>(integer(name)); }

  template <class T>
  T* array(const char* name) {
    return reinterpret_cast<T*>(address(name));
  }
};

// The base of a kernel's call, whose fields read themselves from `in`. It is gone once they have.
struct Call {
  Arguments& in;
};

// A kernel with its arguments, to be run any number of times.
struct Launch {
  virtual ~Launch() = default;
  virtual void run() const = 0;
};

struct Kernel {
  const char* name;
  Launch* (*prepare)(Arguments&);
};

struct InstructionSet {
  const char* name;
  const Kernel *begin, *end;
};

extern const InstructionSet portable_set, avx2_set, avx512_set;

// Working memory of the calling thread, aligned to a cache line and valid until its next request.
// Ask before a parallel region: an exception cannot leave one.
float* scratch(Index floats);
