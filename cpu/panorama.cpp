// Joining a panorama, a row per task.
#include "math/panorama.h"

#include "export.h"
#include "threads.h"

namespace {

void join_panorama(const JoinPanoramaArguments& given) {
  parallel_for(given.pictures * given.height, [&](int task) __attribute__((flatten)) {
    const JoinPanoramaArguments args = given;
    const auto join_row = [&, picture = task / args.height,
                           row = task % args.height](int channels) {
      for (int x = 0; x < args.width; ++x) join_pixel(args, channels, picture, row, x);
    };
    // With a constant count, a pixel's channels share one vector.
    if (args.channels == 1) return join_row(1);
    if (args.channels == 3) return join_row(3);
    if (args.channels == 4) return join_row(4);
    join_row(args.channels);
  });
}
EXPORT_KERNEL(join_panorama);

}  // namespace
