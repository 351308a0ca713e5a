"""Code generators. Each renders a program, and imports no head and no spec."""
