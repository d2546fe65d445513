// Each test makes its choices from a seed.
#pragma once

#include <map>

#include "tests/native/scene.h"

namespace tbe::test {

// results.cc: the kernels against plain loops in double precision.
void TestLookup(Random& random, Scene::Size size);
void TestGradients(Random& random, Scene::Size size);
void TestQuantize(Random& random, Scene::Size size);
void TestMove(Random& random, Scene::Size size);

// fuzz.cc: spoilt requests.
void TestBadValues(Random& random, Scene::Size size);
void FuzzArrays(Random& random, Scene::Size size);
void FuzzStore(Random& random, Scene::Size size);

// How a target's mutated requests ended.
struct Outcomes {
  int64_t refused, reported, served;
};
inline std::map<std::string, Outcomes> outcomes;

}  // namespace tbe::test
