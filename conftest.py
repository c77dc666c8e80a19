import os

# Read when SciPy is imported. Without it scikit-learn skips checks and refuses device arrays.
os.environ.setdefault("SCIPY_ARRAY_API", "1")
