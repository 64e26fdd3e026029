"""fp32 GEMMs on 16-bit tensor cores, with each value split into planes."""
