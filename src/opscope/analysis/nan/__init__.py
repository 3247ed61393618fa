"""Find the operator in which a harmful NaN or Inf originated (`opscope nan`)."""
