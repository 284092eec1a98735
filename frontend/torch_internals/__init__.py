"""All that the compiler uses of torch's private names, each with its purpose."""
