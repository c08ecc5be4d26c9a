"""The only package that imports TRL. Its private methods are overridden here, under an exact pin."""
