// Runs one kernel of the extension's own object files without Python, so that a trace of it stays short.
//
//   launch KERNEL NAME=VALUE...
//
// A tensor is DTYPE,SIZE,... and a quantized weight is CODE,ROWS,SCALE_DTYPE,GROUP,HAS_ZEROS. Every list has
// one item. Nothing is checked: `instructions.py` writes the arguments.
#include "bindings/launch.h"

#include <map>
#include <sstream>
#include <string>

#include "core/threads.h"

namespace {

const std::map<std::string, Dtype> DTYPES{{"float32", Dtype::float32},
                                          {"bfloat16", Dtype::bfloat16},
                                          {"float16", Dtype::float16},
                                          {"uint8", Dtype::uint8}};
const std::map<std::string, Code> CODES{
    {"int4", Code::int4}, {"int8", Code::int8}, {"fp4", Code::fp4}, {"fp8", Code::fp8}};

std::map<std::string, std::vector<std::string>> given;

// This byte makes a small, normal number of every dtype and code.
char* filled(Index bytes, int byte = 0x38) {
  return static_cast<char*>(std::memset(std::aligned_alloc(64, round_up(bytes, 64)), byte, bytes));
}

}  // namespace

Arguments::Arguments(void* const*, void*) {}
void Arguments::require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

Index Arguments::list(const char*) { return 1; }
Index Arguments::integer(const char* name) { return static_cast<Index>(real(name)); }
float Arguments::real(const char* name) { return given.count(name) ? std::stof(given[name][0]) : 0; }
std::vector<Index> Arguments::integers(const char* name) { return {integer(name)}; }
int Arguments::choice(const char* name, std::initializer_list<const char*>) { return integer(name); }
Strided Arguments::heads(const char* name, Dtypes dtypes, Shape) { return strided(name, dtypes); }

Strided Arguments::strided(const char* name, Dtypes) {
  if (!given.count(name)) return {};
  const std::vector<std::string>& words = given[name];
  Strided view{DTYPES.at(words[0]), nullptr, static_cast<int>(words.size()) - 1};
  Index bytes = size_of(view.dtype);
  for (int axis = view.axes - 1; axis >= 0; axis--)
    view.strides[axis] = bytes, bytes *= view.shape[axis] = std::stol(words[axis + 1]);
  view.data = filled(bytes);
  return view;
}

Rows Arguments::rows(const char* name, Dtypes dtypes, Index) {
  const Strided view = strided(name, dtypes);
  return {view.dtype, view.data, view.shape[0], view.shape[1]};
}

Weight Arguments::weight(const char* name, Index columns) {
  const std::vector<std::string>& words = given.at(name);
  const Index rows = std::stol(words[1]), room = 4 * rows * columns;
  if (DTYPES.count(words[0])) return {filled(room), DTYPES.at(words[0]), rows};
  const char* zeros = words[4] == "1" ? filled(room, 8) : nullptr;
  return {filled(room), DTYPES.at(words[2]), rows, CODES.at(words[0]), filled(room), zeros, 1, std::stol(words[3])};
}

float* scratch(Index floats) { return static_cast<float*>(std::aligned_alloc(64, round_up(4 * floats, 64))); }
void Worker::wait_for_team() const {}
void run_on_team(int, void (*work)(void*, Worker), void* context) { work(context, Worker{0, 1}); }

// What counts is the part of the trace between the two calls of this.
extern "C" __attribute__((noipa)) void mark_trace() {}

int main(int count, char** words) {
  for (int i = 2; i < count; i++) {
    std::istringstream argument(words[i]);
    std::string name, word;
    std::getline(argument, name, '=');
    while (std::getline(argument, word, ',')) given[name].push_back(word);
  }
#ifdef __aarch64__
  const InstructionSet &base = neon_set, &set = neon_dot_set;
#else
  const InstructionSet &base = avx2_set, &set = avx2_set;
#endif
  const auto is_wanted = [&](const Kernel& kernel) { return kernel.name == std::string(words[1]); };
  const Index place = std::find_if(base.begin, base.end, is_wanted) - base.begin;
  const Launch* launch = set.kernel(place).prepare(Arguments(nullptr, nullptr));
  mark_trace();
  launch->run();
  mark_trace();
}
