/* program ROWS COLS EPS: reads weight and then x as float32, and writes scaled_norm's y. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **arguments) {
  if (count != 4) return 2;
  const size_t rows = atol(arguments[1]), cols = atol(arguments[2]);
  const float eps = atof(arguments[3]);
  float *weight = malloc(cols * sizeof(float)), *row = malloc(cols * sizeof(float));
  if (fread(weight, sizeof(float), cols, stdin) != cols) return 1;
  for (size_t done = 0; done < rows; done++) {
    if (fread(row, sizeof(float), cols, stdin) != cols) return 1;
    float squares = 0;
    for (size_t col = 0; col < cols; col++) squares += row[col] * row[col];
    for (size_t col = 0; col < cols; col++) row[col] *= weight[col] / sqrtf(squares / cols + eps);
    fwrite(row, sizeof(float), cols, stdout);
  }
  free(weight);
  free(row);
  return 0;
}
