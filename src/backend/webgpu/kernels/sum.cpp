// Sums along an axis.
#include <cstdlib>

#include "backend/webgpu/kernels/registry.h"
#include "backend/webgpu/kernels/rows.h"
#include "backend/webgpu/launch/parts.h"
#include "problem/sum/problem.h"

namespace ridgeline::webgpu {
namespace {

constexpr int64_t kMostTerms = int64_t{1} << 30;

void run(Recorder& recorder, const SumProblem& problem) {
  const int x_bytes = size_of(problem.dtype);
  const int out_bytes = size_of(problem.out_dtype);
  const auto [outer, inner, lanes, chunks] =
      std::tie(problem.outer, problem.inner, problem.lanes, problem.chunks);
  const View x{
      "x",
      problem.x,
      problem.dtype,
      {outer.size, inner.size, lanes.size, problem.length},
      {outer.x_step / x_bytes, inner.x_step / x_bytes, lanes.x_step / x_bytes, problem.step / x_bytes}};
  const View out{"out",
                 problem.out,
                 problem.out_dtype,
                 {outer.size, inner.size, lanes.size, chunks.size},
                 {outer.out_step / out_bytes, inner.out_step / out_bytes, lanes.out_step / out_bytes,
                  chunks.out_step / out_bytes}};
  // The terms are cut only between chunks.
  const int64_t most_terms =
      std::min(kMostTerms, recorder.most_bytes() / std::max<int64_t>(std::abs(problem.step), x_bytes));
  const int64_t chunks_at_once = std::max<int64_t>(most_terms / problem.chunk_length, 1);
  const int team = team_size(problem.chunk_length, problem.across ? 64 : 16);
  for (int64_t chunk = 0; chunk < chunks.size; chunk += chunks_at_once) {
    const int64_t count = std::min(chunks_at_once, chunks.size - chunk);
    const int64_t first = chunk * problem.chunk_length;
    const int64_t terms = std::min(count * problem.chunk_length, problem.length - first);
    const Views views{x.sliced(3, first, terms).split({0, 1, 2, -1}),
                      out.sliced(3, chunk, count).writing().split({0, 1, 2, -1})};
    for_each_part(recorder, views, [&](const Part& part) {
      const View& results = part.views[1];
      Dispatch(recorder, {"sum"})
          .array(part.views[0])
          .array(results)
          .integer("inner", results.sizes[1])
          .integer("lanes", results.sizes[2])
          .integer("chunks", count)
          .integer("results", results.count())
          .integer("length", terms)
          .integer("chunk_length", problem.chunk_length)
          .integer("team", team)
          .run(ceil_div(results.count(), kThreads / team));
    });
  }
}

const Registration<SumProblem> kSum({run});

}  // namespace
}  // namespace ridgeline::webgpu
