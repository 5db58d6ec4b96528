// A depthwise convolution, with or without a layer before it and a 1x1 layer after it, over bands
// of lines. The wide maps between the three exist only for a band, in the cache.
#include <optional>

#include "cpu/conv/canvas.h"
#include "cpu/conv/gather.h"
#include "cpu/conv/output.h"
#include "cpu/conv/weights.h"

namespace torchragged::conv {
namespace {

constexpr int64_t kCanvasCells = 384;
constexpr int64_t kBandBytes = int64_t{160} * 1024;
constexpr int64_t kLeastBandPixels = 96;  // Each band reads all the weights.

struct Plan {
  Plan(Context& context, const BandPass& p)
      : p(p),
        channels(p.depthwise.groups),
        panels(ceil_div(channels, kCell)),
        expand_depth(p.expand ? p.expand->taps() * p.expand->inputs : 0),
        panel_size((2 + expand_depth + p.depthwise.taps()) * kCell),
        outputs(p.project ? round_up(p.project->outputs, kLanes<float>) : 0),
        limits(p.depthwise, kCanvasCells,
               std::clamp<int64_t>(kBandBytes / sizeof(float) / channels, kLeastBandPixels,
                                   kCanvasCells)) {
    const Geometry& to = p.depthwise.to;
    const double work =
        static_cast<double>(to.pixels) * channels * (p.depthwise.taps() + expand_depth + outputs);
    threads = useful_threads(context, work);
    // Each part computes its first lines' halo again.
    const int64_t ample = std::clamp<int64_t>(to.pixels / (4 * limits.outputs * threads), 1, 16);
    parts = Split(to.pixels, threads == 1 ? 1 : ample * threads);
  }

  int64_t used(int64_t panel) const { return std::min(kCell, channels - panel * kCell); }

  // A panel has the two biases, the depthwise weights and then the first layer's.
  void pack_panel(int64_t panel) const {
    float* target = weights + panel * panel_size;
    const int64_t first = panel * kCell, count = used(panel);
    const Pass& depthwise = p.depthwise;
    read_bias(depthwise, first, count, target, kCell);
    pack_weights(depthwise, depthwise.phases[0], {first, count, 0, 1, 0, 1}, target + 2 * kCell,
                 kCell);
    if (!p.expand) return;
    read_bias(*p.expand, first, count, target + kCell, kCell);
    pack_weights(*p.expand, p.expand->phases[0], {0, 1, 0, p.expand->inputs, first, count},
                 target + (2 + depthwise.taps()) * kCell, round_up(count, kLanes<float>));
  }

  void pack(int64_t share, int64_t shares) const {
    for (int64_t panel = share; panel < panels; panel += shares) pack_panel(panel);
    if (!p.project) return;
    if (share == 0) read_bias(*p.project, 0, p.project->outputs, project_bias(), outputs);
    int64_t turn = 0;
    for_each_panel<float>(p.project->outputs, [&](int64_t column, int64_t width, int64_t count) {
      if (turn++ % shares != share) return;
      pack_weights(*p.project, p.project->phases[0], {0, 1, 0, channels, column, count},
                   project_weights(column), width);
    });
  }

  float* project_bias() const { return weights + panels * panel_size; }
  float* project_weights(int64_t column) const {
    return project_bias() + outputs + column * channels;
  }

  // Parts begin on whole lines.
  int64_t begin(int64_t part) const {
    const Geometry& to = p.depthwise.to;
    const int64_t pixel = parts.begin(part);
    if (pixel == to.pixels) return pixel;
    const Image& image = to.host[to.find(pixel)];
    return pixel - (pixel - image.offset) % image.width;
  }

  const BandPass& p;
  int64_t channels, panels, expand_depth, panel_size, outputs, threads;
  Canvas::Limits limits;
  Split parts;
  float* weights = nullptr;
  const SharedSums* shared = nullptr;
  double* totals = nullptr;  // Image i's share of part j is row i + j, which no other pair has.
};

class Worker {
 public:
  Worker(const Plan& plan, Arena& arena)
      : plan_(plan),
        p_(plan.p),
        capacity_(round_up(plan.limits.outputs, kRowUnit)),
        band_pitch_(spaced<float>(capacity_ * kCell)),
        canvas_(p_.depthwise, plan.limits, arena),
        band_(arena.take<float>(plan.panels * band_pitch_)),
        spare_(arena.take<float>(std::max(kCell, plan.outputs))) {
    if (p_.expand) {
      gather_.emplace(*p_.expand, plan.limits.cells, p_.expand->inputs, false, arena);
      cells_ = arena.take<float*>(round_up(plan.limits.cells, kRowUnit));
      halos_ = arena.take<float>(plan.panels * plan.limits.halo * kCell);
    }
    if (p_.project) {
      output_.emplace(*p_.project, *plan.shared, plan.outputs, arena);
      band_rows_ = arena.take<const float*>(plan.panels * capacity_);
      targets_ = arena.take<float*>(capacity_);
      pixels_ = arena.take<int32_t>(capacity_);
    }
  }

  void start() {
    canvas_.start();
    std::fill_n(band_, plan_.panels * band_pitch_, 0.f);
    if (gather_) gather_->start();
    for (int64_t panel = 0; p_.project && panel < plan_.panels; ++panel) {
      for (int64_t row = 0; row < capacity_; ++row)
        band_rows_[panel * capacity_ + row] = band(panel) + row * kCell;
    }
  }

  void run(int64_t part) {
    const int64_t first = plan_.begin(part), last = plan_.begin(part + 1);
    for (int64_t begin = first, end = 0; begin < last; begin = end) {
      end = canvas_.lay_out(begin, last, p_.expand && begin > first);
      if (gather_) point_at_cells(*gather_);
      for (int64_t panel = 0; panel < plan_.panels; ++panel) run_panel(panel, end - begin);
      if (p_.means) add_up(part);
      output_ ? project(*output_, begin, end - begin) : write(begin, end - begin);
    }
  }

 private:
  float* band(int64_t panel) const { return band_ + panel * band_pitch_; }

  void point_at_cells(Gather<float>& gather) {
    const int64_t first = canvas_.first_input(), count = canvas_.inputs();
    if (count > 0) gather.collect(p_.expand->phases[0], first, first + count, 0, p_.expand->inputs);
    float** next = cells_;
    for (const Run& run : canvas_.runs()) {
      for (int64_t i = 0; i < run.count; ++i) *next++ = canvas_.cell(run.first_cell + i);
    }
    std::fill(next, cells_ + round_up(count, kRowUnit), spare_);
  }

  void run_panel(int64_t panel, int64_t count) {
    const float* weights = plan_.weights + panel * plan_.panel_size;
    if (gather_) {
      expand(*gather_, panel, weights);
    } else {
      const auto* input = static_cast<const float*>(p_.depthwise.input);
      canvas_.copy_from(input + canvas_.first_input() * plan_.channels + panel * kCell,
                        plan_.channels, plan_.used(panel));
    }
    canvas_.convolve(weights + 2 * kCell, weights, plan_.used(panel), band(panel));
    const Run all{0, count};
    activate_cells(band(panel), {&all, 1}, p_.depthwise.activation);
  }

  void expand(const Gather<float>& gather, int64_t panel, const float* weights) {
    const Phase& phase = p_.expand->phases[0];
    RowProduct<float> product{};
    product.rows = gather.table();
    product.count = canvas_.inputs();
    product.segments = gather.segments(phase);
    product.pitch = gather.pitch();
    product.depth = gather.taps_per_segment(phase) * p_.expand->inputs;
    product.bias = weights + kCell;
    product.panel = weights + (2 + p_.depthwise.taps()) * kCell;
    product.width = product.used = round_up(plan_.used(panel), kLanes<float>);
    product.outputs = cells_;
    multiply(product);
    canvas_.activate(p_.expand->activation);
    float* halo = halos_ + panel * plan_.limits.halo * kCell;
    canvas_.restore(halo);
    canvas_.save(halo);
  }

  void project(Output<float>& output, int64_t begin, int64_t count) {
    const int64_t outputs = p_.project->outputs;
    output.begin(0, 0, outputs);
    for (int64_t row = 0; row < count; ++row) {
      pixels_[row] = begin + row;
      targets_[row] = output.place(pixels_[row]);
    }
    std::fill(targets_ + count, targets_ + round_up(count, kRowUnit), spare_);
    RowProduct<float> product{};
    product.rows = band_rows_;
    product.count = count;
    product.segments = plan_.panels;
    product.pitch = capacity_;
    product.depth = kCell;
    product.missing = plan_.panels * kCell - plan_.channels;
    product.outputs = targets_;
    product.to_residual = output.to_residual();
    product.cold_outputs = true;
    for_each_panel<float>(outputs, [&](int64_t column, int64_t width, int64_t used) {
      product.panel = plan_.project_weights(column);
      product.bias = plan_.project_bias() + column;
      product.width = width;
      product.used = used;
      product.output_offset = column;
      multiply(product);
    });
    output.put(targets_, pixels_, count);
  }

  void write(int64_t begin, int64_t count) const {
    const int64_t channels = plan_.channels, pitch = band_pitch_;
    float* target = static_cast<float*>(p_.depthwise.output) + begin * channels;
    for (int64_t row = 0; row < count; ++row, target += channels) {
      const float* cell = band_ + row * kCell;
      for (int64_t c = 0; c < channels; c += kCell, cell += pitch) {
        prefetch(target + c, 2048);
        copy_cell(cell, std::min(kCell, channels - c), target + c);
      }
    }
  }

  void add_up(int64_t part) const {
    for (int64_t panel = 0; panel < plan_.panels; ++panel) {
      const float* cell = band(panel);
      for (const Piece& piece : canvas_.pieces()) {
        Vector<float> low{}, high{};
        for (int64_t i = piece.lines * piece.width; i > 0; --i, cell += kCell) {
          low += load(cell);
          high += load(cell + kLanes<float>);
        }
        float sums[kCell];
        store(sums, low);
        store(sums + kLanes<float>, high);
        double* totals = plan_.totals + ((part + piece.image) * plan_.panels + panel) * kCell;
        for (int64_t c = 0; c < kCell; ++c) totals[c] += sums[c];
      }
    }
  }

  const Plan& plan_;
  const BandPass& p_;
  int64_t capacity_, band_pitch_;
  Canvas canvas_;
  float *band_, *spare_;  // [panel][pixel][kCell], and where the rows that fill a tile go.
  std::optional<Gather<float>> gather_;
  float** cells_ = nullptr;
  float* halos_ = nullptr;
  std::optional<Output<float>> output_;
  const float** band_rows_ = nullptr;
  float** targets_ = nullptr;
  int32_t* pixels_ = nullptr;
};

void write_means(const Plan& plan) {
  const Geometry& to = plan.p.depthwise.to;
  const int64_t pitch = plan.panels * kCell;
  for (int64_t index = 0, part = 0; index < to.count; ++index) {
    const Image& image = to.host[index];
    while (plan.begin(part + 1) <= image.offset) ++part;
    double* total = plan.totals + (part + index) * pitch;
    for (const double* more = total; plan.begin(part + 1) < image.offset + image.pixels; ++part) {
      more += pitch;
      for (int64_t c = 0; c < pitch; ++c) total[c] += more[c];
    }
    const double scale = 1.0 / image.pixels;
    for (int64_t c = 0; c < plan.channels; ++c)
      plan.p.means[index * plan.channels + c] = static_cast<float>(total[c] * scale);
  }
}

}  // namespace

bool convolve_bands(Context& context, const BandPass& p) {
  if (p.depthwise.residual || !Canvas::fits(p.depthwise)) return false;
  Plan plan(context, p);
  const SharedSums shared(context, p.depthwise, 0);
  plan.shared = &shared;
  plan.weights =
      context.scratch<float>(plan.panels * plan.panel_size + (1 + plan.channels) * plan.outputs);
  constexpr int64_t kLeastPacked = 32768;
  const bool many = plan.channels * (plan.expand_depth + plan.outputs) > kLeastPacked;
  const int64_t shares = many ? plan.threads : 1;
  context.parallel_for(shares, 1, [&](int64_t share, int64_t end) {
    for (; share < end; ++share) plan.pack(share, shares);
  });
  if (p.means) {
    const int64_t count = (plan.parts.pieces() + p.depthwise.to.count) * plan.panels * kCell;
    plan.totals = context.scratch<double>(count);
    std::fill_n(plan.totals, count, 0.0);
  }
  run_jobs<Worker>(context, plan, plan.threads, plan.parts.pieces());
  if (p.means) write_means(plan);
  return true;
}

}  // namespace torchragged::conv
