// The small steps between the other kernels, so that a replayed step need not return to PyTorch.

enum class Operation { copy, add, multiply, sigmoid, silu };

// Channels are adjacent in all three tensors, which may repeat along any other axis.
struct Elementwise : Call {
  Operation operation = static_cast<Operation>(in.integer("operation"));
  Dtype dtype = in.dtype("dtype"), output_dtype = in.dtype("output_dtype");
  Heads first = in.heads("first", dtype), second = in.heads("second", dtype);
  Heads output = in.heads("output", output_dtype);
  std::vector<Index> shape = in.integers("shape");
  // Instead, one value may stand for all the channels of an input.
  bool first_is_scalar = in.flag("first_is_scalar"), second_is_scalar = in.flag("second_is_scalar");
};

template <class T, class Output>
void combine_channels(const Elementwise& call, const char* first, const char* second, char* output) {
  const Index count = call.shape[3];
  const auto fetch = [&](const char* from, bool is_scalar, Index i) {
    return is_scalar ? splat(load<T>(from, 0, 1)[0]) : load<T>(from, i, count);
  };
  for (Index i = 0; i < count; i += LANES) {
    Vec x = fetch(first, call.first_is_scalar, i);
    if (call.operation == Operation::add) x += fetch(second, call.second_is_scalar, i);
    if (call.operation == Operation::multiply) x *= fetch(second, call.second_is_scalar, i);
    if (call.operation == Operation::sigmoid) x = sigmoid(x);
    if (call.operation == Operation::silu) x = silu(x);
    store<Output>(output, i, count, x);
  }
}

void combine(const Elementwise& call) {
  with_types(call.dtype, call.output_dtype, [&](auto type, auto output_type) {
    for (Index b = 0; b < call.shape[0]; b++) {
      for (Index t = 0; t < call.shape[1]; t++) {
        for (Index h = 0; h < call.shape[2]; h++) {
          combine_channels<decltype(type), decltype(output_type)>(
              call, call.first.at(b, t, h), call.second.at(b, t, h), call.output.at(b, t, h));
        }
      }
    }
  });
}
