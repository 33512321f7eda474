// The Python entry points. A kernel's entry point only reads its arguments into a launch, which `run` runs.
#include "bindings/dlpack.h"

#include <stdexcept>

#include "bindings/launch.h"
#include "core/threads.h"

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

// The fastest comes first.
constexpr const InstructionSet* SETS[] = {
#if defined(__x86_64__)
    &avx512_bf16_set, &avx512_vnni_set, &avx512_set, &avx2_vnni_set, &avx2_set, &portable_set,
#elif defined(__aarch64__)
    &neon_dot_set,
    &neon_set,
#else
    &portable_set,
#endif
};
const InstructionSet& baseline_set = *std::end(SETS)[-1];

std::vector<const InstructionSet*> supported_sets() {
  std::vector<const InstructionSet*> found;
  for (const InstructionSet* set : SETS) {
    if (set->is_supported()) found.push_back(set);
  }
  return found;
}

const InstructionSet* current_set;

template <class Body>
PyObject* raising_in_python(Body body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
    return nullptr;
  }
}

constexpr const char* LAUNCH = "ropewalk.launch";

Launch* launch_in(PyObject* capsule) { return static_cast<Launch*>(PyCapsule_GetPointer(capsule, LAUNCH)); }

// `number` is the kernel's place in the table of every instruction set.
PyObject* prepare(PyObject* number, PyObject* const* values, Py_ssize_t positional, PyObject* names) {
  return raising_in_python([&]() -> PyObject* {
    Arguments::require(positional == 0, "a kernel takes only keyword arguments");
    const Arguments in(reinterpret_cast<void* const*>(values), names);
    std::unique_ptr<Launch> launch(current_set->kernel(PyLong_AsLong(number)).prepare(in));
    launch->in.close();
    return PyCapsule_New(launch.release(), LAUNCH, [](PyObject* capsule) { delete launch_in(capsule); });
  });
}

struct ReleasedInterpreter {
  PyThreadState* state = PyEval_SaveThread();
  ~ReleasedInterpreter() { PyEval_RestoreThread(state); }
};

PyObject* run(PyObject*, PyObject* const* capsules, Py_ssize_t count) {
  return raising_in_python([&]() -> PyObject* {
    std::vector<const Launch*> launches(count);
    std::transform(capsules, capsules + count, launches.begin(), launch_in);
    if (PyErr_Occurred()) return nullptr;
    {
      ReleasedInterpreter released;
      for (const Launch* launch : launches) launch->run();
    }
    Py_RETURN_NONE;
  });
}

// In Python, asking for a stride takes longer than all of a kernel's checks of that tensor do.
PyObject* adjacent_channels(PyObject*, PyObject* value) {
  dlpack::Tensor tensor;
  if (!dlpack::describe(value, tensor) || dlpack::has_adjacent_channels(tensor)) return Py_NewRef(value);
  return PyObject_CallMethod(value, "contiguous", nullptr);
}

// Python could not list these without touching every value, which takes longer than a small layer does.
PyObject* member_ids(PyObject*, PyObject* dictionaries) {
  return raising_in_python([&]() -> PyObject* {
    std::vector<PyObject*> ids;
    for (Py_ssize_t i = 0, count = PyList_Size(dictionaries); i < count; i++) {
      PyObject *dictionary = PyList_GetItem(dictionaries, i), *key, *value;
      for (Py_ssize_t place = 0; PyDict_Next(dictionary, &place, &key, &value);) {
        ids.push_back(key);
        ids.push_back(value);
      }
      ids.push_back(nullptr);
    }
    if (PyErr_Occurred()) return nullptr;
    return PyBytes_FromStringAndSize(reinterpret_cast<char*>(ids.data()), ids.size() * sizeof ids[0]);
  });
}

PyObject* instruction_set(PyObject*, PyObject*) { return PyUnicode_FromString(current_set->name); }

PyObject* instruction_sets(PyObject*, PyObject*) {
  const auto sets = supported_sets();
  PyObject* names = PyList_New(sets.size());
  for (size_t i = 0; names && i < sets.size(); i++)
    PyList_SetItem(names, i, PyUnicode_FromString(sets[i]->name));
  return names;
}

PyObject* use_instruction_set(PyObject*, PyObject* name) {
  for (const InstructionSet* candidate : supported_sets()) {
    if (PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, candidate->name) == 0) {
      current_set = candidate;
      Py_RETURN_TRUE;
    }
  }
  Py_RETURN_FALSE;
}

// Every processor with AMX has AVX-512 BF16 too.
PyObject* has_bfloat16_units(PyObject*, PyObject*) {
#if defined(__x86_64__)
  return PyBool_FromLong(__builtin_cpu_supports("avx512bf16"));
#else
  Py_RETURN_FALSE;
#endif
}

template <class Function>
PyCFunction as_method(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

PyMethodDef methods[] = {
    {"run", as_method(run), METH_FASTCALL, "Runs the given launches in order."},
    {"adjacent_channels", adjacent_channels, METH_O, "Copies a tensor if its last axis is strided."},
    {"member_ids", member_ids, METH_O, "Packs the addresses of all keys and values in a list of dicts."},
    {"instruction_set", instruction_set, METH_NOARGS, "Names the instruction set in use."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "Names the sets that the CPU has, fastest first."},
    {"has_bfloat16_units", has_bfloat16_units, METH_NOARGS, "Says whether the CPU multiplies bfloat16."},
    {"use_instruction_set", use_instruction_set, METH_O,
     "Switches to a set, for tests. Returns False if the CPU lacks it."},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", "Inner loops of the CPU backend.", 0, methods};

bool add_kernel(PyObject* module, long place) {
  const char* name = baseline_set.begin[place].name;
  auto* method = new PyMethodDef{name, as_method(prepare), METH_FASTCALL | METH_KEYWORDS, nullptr};
  PyObject* number = PyLong_FromLong(place);
  PyObject* function = number ? PyCFunction_NewEx(method, number, nullptr) : nullptr;
  const bool added = PyModule_AddObjectRef(module, name, function) == 0;
  Py_XDECREF(number);
  Py_XDECREF(function);
  return added;
}

}  // namespace

PyMODINIT_FUNC PyInit__kernels() {
  current_set = supported_sets().front();
  PyObject* module = dlpack::connect() && connect_to_thread_pool() ? PyModule_Create(&definition) : nullptr;
  for (long place = 0; module && place < baseline_set.end - baseline_set.begin; place++) {
    if (!add_kernel(module, place)) Py_CLEAR(module);
  }
  return module;
}
