"""Turns quantised layers, which readers write as float operators, into integer operators."""
