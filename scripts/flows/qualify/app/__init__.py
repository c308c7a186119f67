"""What an application needs beside a graph, and the Python that shows how to use it."""
