"""MindSpore as a source. It is read as text, and imported only in a process of its own."""
