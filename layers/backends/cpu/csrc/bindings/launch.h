// How a kernel declares its arguments, and how the entry points find and run it.
#pragma once

#include "core/types.h"

// Holds the dtypes that a field accepts.
struct Dtypes {
  unsigned bits = 0;

  constexpr Dtypes(Dtype dtype) : bits(1u << static_cast<int>(dtype)) {}
  constexpr Dtypes(std::initializer_list<Dtype> dtypes) {
    for (Dtype dtype : dtypes) bits |= Dtypes(dtype).bits;
  }
  constexpr bool has(Dtype dtype) const { return bits & Dtypes(dtype).bits; }
};

constexpr Dtypes FLOATS{Dtype::float32, Dtype::bfloat16, Dtype::float16};

template <class T>
constexpr Dtype dtype_of() {
  if constexpr (std::is_same_v<T, float>)
    return Dtype::float32;
  else if constexpr (std::is_same_v<T, bool>)
    return Dtype::boolean;
  else if constexpr (std::is_same_v<T, int32_t>)
    return Dtype::int32;
  else
    return std::enable_if_t<std::is_same_v<T, Index>, Dtype>::int64;
}

// Reads the keyword arguments of an entry point, which must come in the order in which they are read.
//
// This is the only way from a tensor to an address. Each reader throws unless it is given a CPU tensor with
// the dtype and the layout that it names, and with at least the given size. Python vouches for the values
// in index tensors.
class Arguments {
 public:
  Arguments(void* const* values, void* names);  // They are `PyObject`s.
  // Throws if an argument is left unread. Afterwards every reader throws.
  void close();

  // Lets the next argument be None or left out, in which case it reads as zeros.
  Arguments& optional(bool allowed = true) { return optional_ = allowed, *this; }
  // Throws with this message, for a condition that relates several arguments.
  static void require(bool holds, const char* message);

  Index integer(const char* name);  // It saturates.
  float real(const char* name);
  std::vector<Index> integers(const char* name);
  int choice(const char* name, std::initializer_list<const char*> options);  // It finds a string's place.
  bool flag(const char* name) { return integer(name) != 0; }
  int threads() { return static_cast<int>(std::max<Index>(1, integer("threads"))); }

  Strided strided(const char* name, Dtypes dtypes);
  Strided heads(const char* name, Dtypes dtypes, Shape least = {});  // It has 4 axes and adjacent channels.
  Rows rows(const char* name, Dtypes dtypes, Index least = 0);       // It is contiguous.
  // A weight has `columns` columns. It is a tensor, or (code, codes, scales, zeros, block_rows, group).
  Weight weight(const char* name, Index columns);

  template <class T>
  T* array(const char* name, Index least) {
    return reinterpret_cast<T*>(rows(name, dtype_of<T>(), least).data);
  }

  // Opens a list and returns its length. The readers take its items in order, under the list's name.
  Index list(const char* name);

 private:
  void* take(const char* name);

  void *const *values_, *names_, *list_ = nullptr;
  Index count_, next_ = 0, items_ = 0, next_item_ = 0;
  bool optional_ = false;
};

// A kernel's arguments derive from this, and their fields read themselves from `in`.
struct Call {
  Arguments& in;
};

// Binds a kernel to its arguments, to be run any number of times. It does not keep their tensors alive.
struct Launch {
  Arguments in;  // It lives here so that `Call::in` is valid for as long as the call is.

  explicit Launch(const Arguments& arguments) : in(arguments) {}
  virtual ~Launch() = default;
  virtual void run() const = 0;
};

// Names the dot-product instructions that a kernel uses where a set has them.
enum class Dots { none, integer, bfloat16 };

struct Kernel {
  const char* name;
  Launch* (*prepare)(const Arguments&);
  Dots dots;
};

// A set that adds dot products to a `base` holds only the kernels that use them. The others are null.
struct InstructionSet {
  const char* name;
  bool (*is_supported)();
  const Kernel *begin, *end;
  const InstructionSet* base;

  const Kernel& kernel(Index place) const {
    return begin[place].prepare ? begin[place] : base->kernel(place);
  }
};

extern const InstructionSet portable_set, neon_set, neon_dot_set;
extern const InstructionSet avx2_set, avx2_vnni_set, avx512_set, avx512_vnni_set, avx512_bf16_set;
