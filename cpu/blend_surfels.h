// Blending 2D Gaussians, on the tile lists of the 3D ones.
#pragma once

#include "arguments/surfels.h"

struct TileLists;

void blend_surfels(TileLists& lists, const BlendSurfelsArguments& args);
void blend_surfels_backward(TileLists& lists, const BlendSurfelsBackwardArguments& args);
