// Joining a panorama, with a thread per pixel on a grid of (columns, rows, pictures).
#include "arguments/tiles.h"
#include "math/panorama.h"

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    join_panorama(JoinPanoramaArguments args) {
  const int column = blockIdx.x * ROW_THREADS + threadIdx.x;
  if (column < args.width) join_pixel(args, args.channels, blockIdx.z, blockIdx.y, column);
}
