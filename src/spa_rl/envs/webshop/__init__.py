"""The WebShop benchmark (Yao et al., 2022), with no Java and no torch."""
