"""The compiled module, which joins the compiler and the runtime, and the cache that stores it."""
