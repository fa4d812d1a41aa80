"""Text, JSON and HTML views of saved runs and real snapshots. They never import torch."""
