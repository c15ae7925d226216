"""Runs the steps that the scheduler plans. Everything here may touch the device."""
