"""Studies: train each arm with several seeds, and find out which differences are more than noise.

Start at run.py. procedure.py decides what to run next, and contrast.py gives the verdicts.
"""
