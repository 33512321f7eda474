// The Python entry points. They take addresses and sizes as plain numbers, so no torch header is needed.
#include <Python.h>

#include <stdexcept>

#include "calls.h"

float* scratch(Index floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> lines;
  const size_t needed = floats / 16 + 1;
  if (lines.size() < needed) lines = std::vector<Line>(needed);
  return reinterpret_cast<float*>(lines.data());
}

namespace {

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    found.push_back(&avx512_kernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&avx2_kernels);
#endif
  found.push_back(&portable_kernels);
  return found;
}

const Kernels* kernels = supported_kernels().front();

// Reads positional arguments in order. Braced initializers are evaluated left to right.
class Arguments {
 public:
  Arguments(PyObject* const* items, Py_ssize_t count) : next_(items), end_(items + count) {}

  bool done() const { return next_ == end_; }
  Index integer() { return PyLong_AsLongLong(take()); }
  int threads() { return static_cast<int>(integer()); }
  bool flag() { return integer() != 0; }
  float real() { return static_cast<float>(PyFloat_AsDouble(take())); }
  Dtype dtype() { return static_cast<Dtype>(integer()); }

  template <class T = char>
  T* optional() {
    PyObject* item = take();
    if (item == Py_None) return nullptr;
    T* address = static_cast<T*>(PyLong_AsVoidPtr(item));
    if (!address) throw std::invalid_argument("a tensor has no memory; its storage was freed");
    return address;
  }

  template <class T = char>
  T* address() {
    if (T* found = optional<T>()) return found;
    throw std::invalid_argument("expected an address, got None");
  }

  // An address, then a tuple that starts with the batch, token and head strides in elements.
  Heads heads(Dtype dtype) {
    char* data = address();
    PyObject* strides = take();
    const auto stride = [&](int axis) -> Index {
      PyObject* item = PyTuple_GetItem(strides, axis);
      return item ? PyLong_AsLongLong(item) * size_of(dtype) : 0;
    };
    return {data, stride(0), stride(1), stride(2)};
  }

  Rows rows() { return {dtype(), address(), integer(), integer(), dtype(), optional(), real()}; }

 private:
  PyObject* take() {
    if (done()) throw std::invalid_argument("too few arguments");
    return *next_++;
  }

  PyObject *const *next_, *const *end_;
};

Rotation read_rotation(Arguments& in) {
  Rotation call{in.dtype(),           {},           in.address(), in.address(),
                in.optional<Index>(), in.integer(), in.integer(), in.integer(),
                in.integer(),         in.integer(), in.flag(),    in.threads()};
  for (Rotation::Operand& operand : call.operands) {
    if (!in.done()) operand = {in.heads(call.dtype), in.address(), in.integer()};
  }
  return call;
}

Attention read_attention(Arguments& in) {
  const Dtype dtype = in.dtype();
  Attention call{dtype,
                 in.heads(dtype),
                 in.heads(dtype),
                 in.heads(dtype),
                 in.address(),
                 in.optional<bool>(),
                 in.optional<float>(),
                 in.optional<Index>(),
                 in.integer(),
                 in.integer(),
                 in.integer(),
                 in.integer(),
                 in.integer(),
                 in.integer(),
                 in.integer(),
                 in.integer(),
                 in.integer(),
                 in.integer(),
                 in.flag(),
                 in.real(),
                 in.real(),
                 in.threads()};
  if (!in.done()) {
    call.kept = in.integer();
    for (Heads* heads : {&call.kept_query, &call.kept_key, &call.kept_value}) *heads = in.heads(dtype);
    call.kept_positions = in.address<Index>();
  }
  return call;
}

Store read_store(Arguments& in) {
  Store call{in.dtype(), {}, {}, {}, in.integer(), in.integer(), in.integer(), in.integer(), in.integer()};
  for (int i = 0; i < 2 && !in.done(); i++) {
    call.source[i] = in.heads(call.dtype);
    call.ring[i] = in.heads(call.dtype);
    call.channels[i] = in.integer();
  }
  return call;
}

Projection read_projection(Arguments& in) {
  Projection call{in.rows(), in.dtype(), {}, in.flag(), in.optional(), in.threads()};
  call.parts.reserve(3);
  while (!in.done()) call.parts.push_back({in.address(), in.optional(), in.address(), in.integer()});
  return call;
}

Normalization read_normalization(Arguments& in) { return {in.rows(), in.address(), in.threads()}; }

void run(const Rotation& call) { kernels->rotate(call); }
void run(const Attention& call) { kernels->attend(call); }
void run(const Projection& call) { kernels->project(call); }
void run(const Normalization& call) { kernels->normalize(call); }

void run(const Store& call) {
  for (int i = 0; i < 2 && call.channels[i] > 0; i++) {
    for (Index b = 0; b < call.batch; b++) {
      for (Index t = 0; t < call.tokens; t++) {
        const Index slot = (call.start + t) % call.slots, bytes = call.channels[i] * size_of(call.dtype);
        for (Index h = 0; h < call.heads; h++)
          std::memmove(call.ring[i].at(b, slot, h), call.source[i].at(b, t, h), bytes);
      }
    }
  }
}

struct ReleasedInterpreter {
  PyThreadState* state = PyEval_SaveThread();
  ~ReleasedInterpreter() { PyEval_RestoreThread(state); }
};

template <auto read_call>
PyObject* entry(PyObject*, PyObject* const* items, Py_ssize_t count) {
  try {
    Arguments in(items, count);
    const auto call = read_call(in);
    if (PyErr_Occurred()) return nullptr;
    ReleasedInterpreter released;
    run(call);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
    return nullptr;
  }
  Py_RETURN_NONE;
}

PyObject* instruction_set(PyObject*, PyObject*) { return PyUnicode_FromString(kernels->name); }

PyObject* use_instruction_set(PyObject*, PyObject* name) {
  for (const Kernels* candidate : supported_kernels()) {
    if (PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, candidate->name) == 0) {
      kernels = candidate;
      Py_RETURN_TRUE;
    }
  }
  Py_RETURN_FALSE;
}

template <auto read_call>
PyMethodDef method(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry<read_call>)), METH_FASTCALL,
          nullptr};
}

PyMethodDef methods[] = {
    method<read_rotation>("rotate"),
    method<read_attention>("attend"),
    method<read_store>("store"),
    method<read_projection>("project"),
    method<read_normalization>("normalize"),
    {"instruction_set", instruction_set, METH_NOARGS, "The name of the instruction set in use."},
    {"use_instruction_set", use_instruction_set, METH_O,
     "Switches to a set, for tests; False if the CPU lacks it."},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", "Inner loops of the CPU backend.", 0, methods};

}  // namespace

PyMODINIT_FUNC PyInit__kernels() { return PyModule_Create(&definition); }
