// The CPU kernels. Each takes the same argument struct as its CUDA counterpart.
#pragma once

#include "arguments/blend.h"
#include "arguments/jacobian.h"
#include "arguments/loss.h"
#include "arguments/spans.h"
#include "arguments/update.h"

struct TileLists;

void project(const ProjectArguments& args);
void project_backward(const ProjectBackwardArguments& args);
void blend(TileLists& lists, const BlendArguments& args);
void blend_backward(TileLists& lists, const BlendBackwardArguments& args);
void play(TileLists& lists, const BlendArguments& args);
void photometric_loss(const LossArguments& args);
void adam(const AdamArguments& args);
void update(const UpdateArguments& args);
void perturb(const PerturbArguments& args);
void find_spans(const SpanArguments& args);

void project_tangent(const ProjectTangentArguments& args);
void blend_tangent(TileLists& lists, const BlendTangentArguments& args);
void blend_curvature(TileLists& lists, const BlendCurvatureArguments& args);
void project_curvature(const ProjectCurvatureArguments& args);
