"""ForestQ against tuned deep RL: python -m benchmarks.peers DIRECTORY"""
