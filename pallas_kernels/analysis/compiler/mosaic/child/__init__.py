"""What runs on jaxlib 0.8.1, in a process of its own. It can import nothing but that and the standard library."""
