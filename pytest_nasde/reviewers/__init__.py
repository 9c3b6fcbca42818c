"""Scoring finished work with a model that cannot tell whose it is."""
