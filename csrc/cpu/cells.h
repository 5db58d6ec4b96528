// One step of one sequence, for each kind of recurrent cell. `n` is the hidden size, `input` and
// `product` are what the input and h add to the gates, and `kept` is as RecurrentLayer has it.
#pragma once

#include "common/activation.h"

// No two operands overlap, and there are too many for the compiler to check that at run time.
#ifdef __clang__
#define TR_APART _Pragma("clang loop vectorize(assume_safety)")
#else
#define TR_APART _Pragma("GCC ivdep")
#endif

namespace torchragged {

TR_HD double hyperbolic(double x) { return tanh(x); }

// A call into libm would not vectorise. Near 0 the quotient would cancel, so the series serves.
TR_HD float hyperbolic(float x) {
  const float square = x * x;
  const float tail = 2 / 15.f + square * (-17 / 315.f + square * (62 / 2835.f));
  const float series = x + x * square * (-1 / 3.f + square * tail);
  return square < 0.09f ? series : 1 - 2 / (exponential(2 * x) + 1);
}

template <class A>
TR_HD A logistic(A x) {
  return activate(x, Activation::kSigmoid);
}

template <class A>
void lstm_step(int64_t n, const A* input, const A* product, A* c, A* h, A* kept) {
  TR_APART for (int64_t j = 0; j < n; ++j) {
    const A i = logistic(input[j] + product[j]);
    const A f = logistic(input[n + j] + product[n + j]);
    const A g = hyperbolic(input[2 * n + j] + product[2 * n + j]);
    const A o = logistic(input[3 * n + j] + product[3 * n + j]);
    kept[j] = i;
    kept[n + j] = f;
    kept[2 * n + j] = g;
    kept[3 * n + j] = o;
    kept[4 * n + j] = c[j];
    c[j] = f * c[j] + i * g;
    h[j] = o * hyperbolic(c[j]);
  }
}

// Takes `c_grad` one step back, and computes `h` again.
template <class A>
void lstm_step_grad(int64_t n, const A* kept, const A* h_grad, A* c_grad, A* gates_grad, A* h) {
  TR_APART for (int64_t j = 0; j < n; ++j) {
    const A i = kept[j], f = kept[n + j], g = kept[2 * n + j], o = kept[3 * n + j];
    const A previous = kept[4 * n + j], squashed = hyperbolic(f * previous + i * g);
    const A total = c_grad[j] + h_grad[j] * o * (1 - squashed * squashed);
    gates_grad[j] = total * g * i * (1 - i);
    gates_grad[n + j] = total * previous * f * (1 - f);
    gates_grad[2 * n + j] = total * i * (1 - g * g);
    gates_grad[3 * n + j] = h_grad[j] * squashed * o * (1 - o);
    c_grad[j] = total * f;
    h[j] = o * squashed;
  }
}

template <class A>
void gru_step(int64_t n, const A* input, const A* product, const A* bias, A* h, A* kept) {
  TR_APART for (int64_t j = 0; j < n; ++j) {
    const A r = logistic(input[j] + product[j]);
    const A z = logistic(input[n + j] + product[n + j]);
    const A from_h = product[2 * n + j] + bias[j];
    const A candidate = hyperbolic(input[2 * n + j] + r * from_h);
    kept[j] = r;
    kept[n + j] = z;
    kept[2 * n + j] = candidate;
    kept[3 * n + j] = from_h;
    h[j] = candidate + z * (h[j] - candidate);
  }
}

// Leaves in `h_grad` the part that reaches the previous h past the gates.
template <class A>
void gru_step_grad(int64_t n, const A* kept, const A* previous, A* h_grad, A* input_grad,
                   A* product_grad) {
  TR_APART for (int64_t j = 0; j < n; ++j) {
    const A r = kept[j], z = kept[n + j], candidate = kept[2 * n + j];
    const A inner = h_grad[j] * (1 - z) * (1 - candidate * candidate);
    input_grad[j] = product_grad[j] = inner * kept[3 * n + j] * r * (1 - r);
    input_grad[n + j] = product_grad[n + j] = h_grad[j] * (previous[j] - candidate) * z * (1 - z);
    input_grad[2 * n + j] = inner;
    product_grad[2 * n + j] = inner * r;
    h_grad[j] *= z;
  }
}

template <class A>
void elman_step(int64_t n, bool relu, const A* input, const A* product, A* h, A* kept) {
  TR_APART for (int64_t j = 0; j < n; ++j) {
    const A sum = input[j] + product[j];
    h[j] = kept[j] = relu ? activate(sum, Activation::kRelu) : hyperbolic(sum);
  }
}

template <class A>
void elman_step_grad(int64_t n, bool relu, const A* kept, const A* h_grad, A* gates_grad) {
  TR_APART for (int64_t j = 0; j < n; ++j) {
    gates_grad[j] = relu ? activation_grad(h_grad[j], kept[j], Activation::kRelu)
                         : h_grad[j] * (1 - kept[j] * kept[j]);
  }
}

}  // namespace torchragged
