// The optimizers' maths, written once for every platform. docs/training.md has the formulas.
//
// An optimizer is a struct of floats, filled in order from its Python definition, with an Update
// that works on one row through the platform's `Row` type:
//
//   row.dim(), row.grad_squares()     the width, and the sum of the squared gradient;
//   row.state(k), row.set_state(k, v) per-row slot k;
//   row.Sum(fn)                       the sum of fn(x) over the row's elements;
//   row.Write(fn)                     stores fn(x) as each new weight. Called once, last.
//
// `x` stands for some of the row's elements: x.weight(), x.grad(), x.state(k) and
// x.set_state(k, v) for per-element slot k, and x.keep(v), whose value later passes read back
// as x.grad().
//
// kElementwise says that Update calls only row.Write, so that some of a row's columns can be
// stepped without the others.
#pragma once

#include "xla_ffi/common/lanes.h"
#include "xla_ffi/common/type_list.h"

namespace tbe {

inline constexpr int kMaxSlots = 2;
inline constexpr int kMaxSettings = 8;

// One array of float32 optimizer state: [rows] if per_row, else [rows, dim].
struct Slot {
  const char* name = nullptr;
  bool per_row = false;
  bool squares = false;  // Update takes its square root.
};

struct Settings {
  float values[kMaxSettings];
};

template <class F>
TBE_INLINE F Square(F x) {
  return x * x;
}

// a / b, or `otherwise` where b is not positive.
template <class F>
TBE_INLINE F Ratio(F a, F b, F otherwise = F{}) {
  return b > 0.0f ? a / b : otherwise;
}

template <class Row>
TBE_INLINE float WeightNorm(Row& row) {
  return Sqrt(row.Sum([](auto x) TBE_LAMBDA { return Square(x.weight()); }));
}

struct Sgd {
  static constexpr const char* kName = "sgd";
  static constexpr Slot kSlots[kMaxSlots] = {};
  static constexpr bool kElementwise = true;
  float learning_rate;

  template <class Row>
  TBE_INLINE void Update(Row& row) const {
    row.Write([&](auto x) TBE_LAMBDA { return x.weight() - learning_rate * x.grad(); });
  }
};

struct Adagrad {
  static constexpr const char* kName = "adagrad";
  static constexpr Slot kSlots[kMaxSlots] = {{.name = "sum_of_squares", .squares = true}};
  static constexpr bool kElementwise = true;
  float learning_rate, eps;

  template <class Row>
  TBE_INLINE void Update(Row& row) const {
    row.Write([&](auto x) TBE_LAMBDA {
      const auto squares = x.state(0) + Square(x.grad());
      x.set_state(0, squares);
      return x.weight() - learning_rate * Ratio(x.grad(), Sqrt(squares) + eps);
    });
  }
};

struct RowwiseAdagrad {
  static constexpr const char* kName = "rowwise_adagrad";
  static constexpr Slot kSlots[kMaxSlots] = {
      {.name = "sum_of_squares", .per_row = true, .squares = true}};
  static constexpr bool kElementwise = false;
  float learning_rate, eps, l2, decoupled_decay, max_norm;

  template <class Row>
  TBE_INLINE void Update(Row& row) const {
    const float squares =
        l2 == 0.0f ? row.grad_squares()
                   : row.Sum([&](auto x) TBE_LAMBDA { return Square(x.grad() + l2 * x.weight()); });
    const float total = row.state(0) + squares / row.dim();
    row.set_state(0, total);
    float rate = Ratio(learning_rate, Sqrt(total) + eps);
    float keep = 1.0f - rate * l2 - learning_rate * decoupled_decay;
    const auto stepped = [&](auto x) TBE_LAMBDA { return keep * x.weight() - rate * x.grad(); };
    if (max_norm > 0.0f) {
      const float norm = Sqrt(row.Sum([&](auto x) TBE_LAMBDA { return Square(stepped(x)); }));
      const float shrink = max_norm / Max(norm, max_norm);
      rate *= shrink;
      keep *= shrink;
    }
    row.Write(stepped);
  }
};

// Adam, with one second moment a row if kRowwise, and LAMB's trust ratio if kTrust.
template <bool kRowwise, bool kTrust>
struct AdamFamily {
  static constexpr const char* kName = kTrust ? (kRowwise ? "partial_rowwise_lamb" : "lamb")
                                              : (kRowwise ? "partial_rowwise_adam" : "adam");
  static constexpr Slot kSlots[kMaxSlots] = {{.name = "mu"},
                                             {.name = "nu", .per_row = kRowwise, .squares = true}};
  static constexpr bool kElementwise = !kRowwise && !kTrust;
  float learning_rate, b1, b2, eps, weight_decay;
  float unbias1, unbias2;  // Set by Prepare.

  TBE_INLINE void Prepare(int64_t step) {
    unbias1 = static_cast<float>(1.0 / (1.0 - pow(double{b1}, static_cast<double>(step))));
    unbias2 = static_cast<float>(1.0 / (1.0 - pow(double{b2}, static_cast<double>(step))));
  }

  template <class Row>
  TBE_INLINE void Update(Row& row) const {
    [[maybe_unused]] float row_scale = 0.0f;
    if constexpr (kRowwise) {
      const float nu = b2 * row.state(1) + (1.0f - b2) * (row.grad_squares() / row.dim());
      row.set_state(1, nu);
      row_scale = Ratio(unbias1, Sqrt(nu * unbias2) + eps);
    }
    const auto direction = [&, row_scale](auto x) TBE_LAMBDA {
      const auto mu = b1 * x.state(0) + (1.0f - b1) * x.grad();
      x.set_state(0, mu);
      if constexpr (kRowwise) {
        return mu * row_scale + weight_decay * x.weight();
      } else {
        const auto nu = b2 * x.state(1) + (1.0f - b2) * Square(x.grad());
        x.set_state(1, nu);
        return Ratio(mu * unbias1, Sqrt(nu * unbias2) + eps) + weight_decay * x.weight();
      }
    };
    if constexpr (kTrust) {
      const float norm = Sqrt(row.Sum([&](auto x) TBE_LAMBDA {
        const auto u = direction(x);
        x.keep(u);
        return Square(u);
      }));
      const float weight_norm = WeightNorm(row);
      const float rate =
          learning_rate * (weight_norm > 0.0f ? Ratio(weight_norm, norm, 1.0f) : 1.0f);
      row.Write([&](auto x) TBE_LAMBDA { return x.weight() - rate * x.grad(); });
    } else {
      row.Write([&](auto x) TBE_LAMBDA { return x.weight() - learning_rate * direction(x); });
    }
  }
};

struct Lars {
  static constexpr const char* kName = "lars";
  static constexpr Slot kSlots[kMaxSlots] = {{.name = "momentum"}};
  static constexpr bool kElementwise = false;
  float learning_rate, weight_decay, trust_coefficient, momentum;

  template <class Row>
  TBE_INLINE void Update(Row& row) const {
    const float norm = WeightNorm(row);
    const float below = Sqrt(row.grad_squares()) + weight_decay * norm;
    const float rate =
        learning_rate * (norm > 0.0f ? Ratio(trust_coefficient * norm, below, 1.0f) : 1.0f);
    row.Write([&](auto x) TBE_LAMBDA {
      const auto velocity = momentum * x.state(0) + rate * (x.grad() + weight_decay * x.weight());
      x.set_state(0, velocity);
      return x.weight() - velocity;
    });
  }
};

// FTRL-Proximal. The linear term is kept multiplied by the learning rate, so that a schedule
// changes the size of new steps and does not rescale the weights already learned.
struct Ftrl {
  static constexpr const char* kName = "ftrl";
  static constexpr Slot kSlots[kMaxSlots] = {{.name = "sum_of_squares", .squares = true},
                                             {.name = "linear"}};
  static constexpr bool kElementwise = true;
  float learning_rate, l1, l2, beta;

  template <class Row>
  TBE_INLINE void Update(Row& row) const {
    row.Write([&](auto x) TBE_LAMBDA {
      using F = decltype(x.grad());
      const F before = x.state(0);
      const F squares = before + Square(x.grad());
      // sqrt(squares) - sqrt(before), without the cancellation.
      const F growth = Ratio(Square(x.grad()), Sqrt(squares) + Sqrt(before));
      const F linear = x.state(1) + learning_rate * x.grad() - growth * x.weight();
      x.set_state(0, squares);
      x.set_state(1, linear);
      const F bound = Splat<F>(learning_rate * l1);
      const F excess = Min(Max(linear, -bound), bound) - linear;
      return Ratio(excess, Sqrt(squares) + (beta + learning_rate * l2), x.weight());
    });
  }
};

using Optimizers =
    TypeList<Sgd, Adagrad, RowwiseAdagrad, AdamFamily<false, false>, AdamFamily<true, false>,
             AdamFamily<false, true>, AdamFamily<true, true>, Lars, Ftrl>;

// Adds what optimizer number `kind` derives from the step, which counts from 1.
TBE_INLINE Settings Prepared(int kind, Settings settings, int64_t step) {
  Visit(Optimizers{}, kind, [&](auto optimizer) TBE_LAMBDA {
    using Optimizer = decltype(optimizer);
    static_assert(sizeof(Optimizer) <= sizeof(Settings));
    if constexpr (requires { &Optimizer::Prepare; }) {
      optimizer = Read<Optimizer>(&settings);
      optimizer.Prepare(step);
      Write(&settings, optimizer);
    }
  });
  return settings;
}

}  // namespace tbe
