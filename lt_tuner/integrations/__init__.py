"""Hooks into torch and its compiler, which send an unchanged program's products to the dispatcher."""
