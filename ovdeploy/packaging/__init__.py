"""Packages of a bundle for programs other than ovdeploy: plain OpenVINO, Model Server and Triton."""
