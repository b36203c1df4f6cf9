"""Observation and action spaces: conversion between the values of an environment and numeric arrays."""
