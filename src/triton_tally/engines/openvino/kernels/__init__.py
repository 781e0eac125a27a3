"""What computes a step's matrix products and attention: Tally's own C++ where it compiles, or else OpenVINO's."""
