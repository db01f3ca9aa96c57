"""Every private name of another library that hydraspeed uses, in one module for each library."""
