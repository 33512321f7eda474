// Checks the arguments of every kernel, and turns tensors into addresses.
#include "bindings/dlpack.h"

#include <stdexcept>
#include <string>

#include "bindings/launch.h"

namespace {

constexpr struct {
  Dtype dtype;
  dlpack::TypeCode type_code;
  const char* name;
} DTYPES[] = {
    {Dtype::float32, dlpack::FLOAT, "float32"}, {Dtype::bfloat16, dlpack::BFLOAT, "bfloat16"},
    {Dtype::float16, dlpack::FLOAT, "float16"}, {Dtype::uint8, dlpack::UINT, "uint8"},
    {Dtype::int8, dlpack::INT, "int8"},         {Dtype::boolean, dlpack::BOOL, "bool"},
    {Dtype::int32, dlpack::INT, "int32"},       {Dtype::int64, dlpack::INT, "int64"},
};

constexpr struct {
  Code code;
  Index bits;
  const char* name;
} CODES[] = {{Code::int4, 4, "int4"}, {Code::int8, 8, "int8"}, {Code::fp4, 4, "fp4"}, {Code::fp8, 8, "fp8"}};

PyObject* as_object(void* pointer) { return static_cast<PyObject*>(pointer); }

bool is_named(PyObject* text, const char* name) {
  return PyUnicode_Check(text) && PyUnicode_CompareWithASCIIString(text, name) == 0;
}

// Returns `str(object)`, or that of one of its attributes.
std::string shown(PyObject* object, const char* attribute = nullptr) {
  PyObject* value = attribute ? PyObject_GetAttrString(object, attribute) : Py_NewRef(object);
  PyObject* text = value ? PyObject_Str(value) : nullptr;
  const char* characters = text ? PyUnicode_AsUTF8AndSize(text, nullptr) : nullptr;
  const std::string result = characters ? characters : "?";
  Py_XDECREF(value);
  Py_XDECREF(text);
  PyErr_Clear();
  return result;
}

[[noreturn]] void reject(const char* name, const std::string& expected, PyObject* value) {
  PyErr_Clear();
  const std::string found =
      PyObject_TypeCheck(value, dlpack::tensor_type)
          ? shown(value, "dtype") + " of " + shown(value, "shape") + " on " + shown(value, "device")
          : shown(value);
  throw std::invalid_argument(std::string("the kernel's ") + name + " must " + expected + ", got " + found);
}

Index as_integer(const char* name, PyObject* value) {
  int overflow;
  const Index number = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (number == -1 && PyErr_Occurred()) reject(name, "be an integer", value);
  return overflow ? overflow * INT64_MAX : number;
}

struct Checked : dlpack::Tensor {
  Dtype dtype;
  Index size;
};

// Every address that a kernel is given comes from here.
Checked as_tensor(const char* name, PyObject* value, Dtypes dtypes) {
  Checked tensor;
  if (!dlpack::describe(value, tensor) || tensor.device_type != dlpack::CPU)
    reject(name, "be a CPU tensor that has memory", value);
  tensor.size = std::accumulate(tensor.shape, tensor.shape + tensor.axes, Index{1}, std::multiplies<>());
  if (!tensor.data || tensor.size == 0)
    throw std::invalid_argument(std::string(name) + " has no memory; it is empty, or its storage was freed");
  tensor.data += tensor.byte_offset;
  for (const auto& known : DTYPES) {
    tensor.dtype = known.dtype;
    if (dtypes.has(known.dtype) && tensor.type_code == known.type_code &&
        tensor.bits == 8 * size_of(known.dtype) && tensor.lanes == 1)
      return tensor;
  }
  std::string names;
  for (const auto& known : DTYPES) {
    if (dtypes.has(known.dtype)) names += (names.empty() ? "" : " or ") + std::string(known.name);
  }
  reject(name, "be " + names, value);
}

Rows as_rows(const char* name, PyObject* value, Dtypes dtypes, Index least) {
  const Checked tensor = as_tensor(name, value, dtypes);
  for (Index axis = tensor.axes - 1, stride = 1; axis >= 0; stride *= tensor.shape[axis--]) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != stride) reject(name, "be contiguous", value);
  }
  if (tensor.size < least) reject(name, "have at least " + std::to_string(least) + " elements", value);
  const Index width = tensor.axes ? tensor.shape[tensor.axes - 1] : 1;
  return {tensor.dtype, tensor.data, tensor.size / width, width};
}

// The stride of an axis of one element says nothing, so it is given that of adjacent elements.
Strided as_strided(const char* name, PyObject* value, Dtypes dtypes) {
  const Checked tensor = as_tensor(name, value, dtypes);
  if (tensor.axes < 1 || tensor.axes > 4) reject(name, "have one to four axes", value);
  Strided view{tensor.dtype, tensor.data, tensor.axes, {}, {}};
  for (int axis = 0; axis < tensor.axes; axis++) {
    view.shape[axis] = tensor.shape[axis];
    view.strides[axis] = (tensor.shape[axis] > 1 ? tensor.strides[axis] : 1) * size_of(tensor.dtype);
  }
  return view;
}

Weight as_quantized(const char* name, PyObject* parts, Index columns) {
  if (PyTuple_Size(parts) != 6) reject(name, "have six parts", parts);
  const auto part = [&](int i) { return PyTuple_GetItem(parts, i); };
  const auto known = std::find_if(std::begin(CODES), std::end(CODES),
                                  [&](const auto& entry) { return is_named(part(0), entry.name); });
  if (known == std::end(CODES)) reject(name, "have a known code", part(0));
  const Index block_rows = as_integer("block_rows", part(4)), group = as_integer("group", part(5));
  Arguments::require(block_rows > 0 && group > 0 && group % RUN == 0,
                     "a group must hold whole runs of codes");
  const Rows codes = as_rows("codes", part(1), Dtype::uint8, 0);
  if (codes.width != round_up(columns, RUN) * known->bits / 8)
    reject("codes", "fill " + std::to_string(columns) + " columns", part(1));
  const Index blocks = ceil_div(codes.count, block_rows) * ceil_div(columns, group);
  const Rows scales =
      as_rows("scales", part(2), {Dtype::float32, Dtype::bfloat16, Dtype::float16, Dtype::uint8}, blocks);
  const char* zeros = part(3) == Py_None ? nullptr : as_rows("zeros", part(3), Dtype::int8, blocks).data;
  return {codes.data, scales.dtype, codes.count, known->code, scales.data, zeros, block_rows, group};
}

}  // namespace

Arguments::Arguments(void* const* values, void* names)
    : values_(values), names_(names), count_(names ? PyTuple_Size(as_object(names)) : 0) {}

void Arguments::close() {
  if (next_ < count_)
    throw std::invalid_argument("unexpected argument " + shown(PyTuple_GetItem(as_object(names_), next_)));
  values_ = nullptr, names_ = list_ = nullptr, items_ = 0;
}

void Arguments::require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Returns null for an optional argument that is not there.
void* Arguments::take(const char* name) {
  const bool optional = std::exchange(optional_, false);
  void* value = nullptr;
  if (next_item_ < items_) {
    value = PyList_GetItem(as_object(list_), next_item_++);
  } else if (next_ < count_ && is_named(PyTuple_GetItem(as_object(names_), next_), name)) {
    value = values_[next_++];
  }
  if (!value && !optional) throw std::invalid_argument(std::string("the next argument must be ") + name);
  return optional && value == Py_None ? nullptr : value;
}

Index Arguments::list(const char* name) {
  PyObject* value = as_object(take(name));
  if (!PyList_Check(value)) reject(name, "be a list", value);
  list_ = value, next_item_ = 0;
  return items_ = PyList_Size(value);
}

Index Arguments::integer(const char* name) {
  PyObject* value = as_object(take(name));
  return value ? as_integer(name, value) : 0;
}

float Arguments::real(const char* name) {
  PyObject* value = as_object(take(name));
  const double number = value ? PyFloat_AsDouble(value) : 0;
  if (number == -1 && PyErr_Occurred()) reject(name, "be a number", value);
  return static_cast<float>(number);
}

std::vector<Index> Arguments::integers(const char* name) {
  std::vector<Index> numbers(list(name));
  for (Index& number : numbers) number = integer(name);
  return numbers;
}

int Arguments::choice(const char* name, std::initializer_list<const char*> options) {
  PyObject* value = as_object(take(name));
  for (const char* const& option : options) {
    if (is_named(value, option)) return static_cast<int>(&option - options.begin());
  }
  reject(name, "be a known one", value);
}

Strided Arguments::strided(const char* name, Dtypes dtypes) {
  PyObject* value = as_object(take(name));
  return value ? as_strided(name, value, dtypes) : Strided{};
}

Strided Arguments::heads(const char* name, Dtypes dtypes, Shape least) {
  PyObject* value = as_object(take(name));
  if (!value) return {};
  const Strided view = as_strided(name, value, dtypes);
  if (view.axes != 4 || view.strides[3] != size_of(view.dtype))
    reject(name, "have four axes and adjacent channels", value);
  for (int axis = 0; axis < 4; axis++) {
    if (view.shape[axis] < least[axis])
      reject(name, "be at least " + std::to_string(least[axis]) + " along axis " + std::to_string(axis),
             value);
  }
  return view;
}

Rows Arguments::rows(const char* name, Dtypes dtypes, Index least) {
  PyObject* value = as_object(take(name));
  return value ? as_rows(name, value, dtypes, least) : Rows{};
}

Weight Arguments::weight(const char* name, Index columns) {
  PyObject* value = as_object(take(name));
  if (PyTuple_Check(value)) return as_quantized(name, value, columns);
  const Rows matrix = as_rows(name, value, FLOATS, 0);
  if (matrix.width != columns) reject(name, "have " + std::to_string(columns) + " columns", value);
  return {matrix.data, matrix.dtype, matrix.count};
}
