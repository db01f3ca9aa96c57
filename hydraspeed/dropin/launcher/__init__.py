"""`hydraspeed exec`, in the place of DeepSpeed's launcher."""
