*convolution_forwardºÀ>²ÈĞ

seedêÈĞ
òÈĞplainêÈĞ2
w ŠÈĞòÈĞrefusedúÈĞsaved