// Every kernel, compiled once per instruction set. The including file defines LANES and REGISTERS.

namespace {
// clang-format off
#include "simd.h"
#include "integers.h"
#include "threads.h"
#include "products.h"
#include "elementwise.h"
#include "rotary.h"
#include "norm.h"
#include "codes.h"
#include "limbs.h"
#include "workspace.h"
#include "coded.h"
#include "weights.h"
#include "linear.h"
#include "head_product.h"
#include "experts.h"
#include "balancing.h"
#include "pages.h"
#include "recurrence.h"
#include "attention_call.h"
#include "softmax.h"
#include "attention.h"
#include "attention_backward.h"
#include "selection.h"
// clang-format on

template <class Fields, void (*kernel)(const Fields&)>
Launch* prepare(Arguments& in) {
  struct Prepared : Launch {
    const Fields call;
    explicit Prepared(Arguments& in) : call{{in}} {}
    void run() const override { kernel(call); }
  };
  return new Prepared(in);
}

constexpr Kernel KERNELS[] = {
    {"combine", prepare<Elementwise, combine>},
    {"rotate", prepare<Rotation, rotate>},
    {"normalize", prepare<Normalization, normalize>},
    {"project", prepare<Linear, project_linear>},
    {"multiply_heads", prepare<HeadProduct, multiply_heads>},
    {"route", prepare<Routing, route>},
    {"mix", prepare<Mixture, mix>},
    {"balance", prepare<Balancing, balance>},
    {"convolve", prepare<Convolution, convolve>},
    {"recur", prepare<Recurrence, recur>},
    {"select", prepare<Selection, select_keys>},
    {"attend_selected", prepare<SelectedAttention, attend_selected>},
    {"store", prepare<Store, store_tokens>},
    {"attend", prepare<Attention, attend>},
    {"attend_backward", prepare<AttentionBackward, attend_backward>},
};
}  // namespace
