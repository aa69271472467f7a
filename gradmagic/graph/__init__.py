"""The recording as a networkx graph, and the questions that are asked of it."""
